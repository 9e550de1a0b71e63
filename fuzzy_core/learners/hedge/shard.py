"""The passes over the rows, which run on a shard."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtrs

from fuzzy_core.learners.hedge import kernels
from fuzzy_core.learners.hedge.params import TUNING
from fuzzy_core.learners.hedge.target import Response
from fuzzy_core.learners.hedge.terms import MAX_BINS, Design, PackedPremises
from fuzzy_core.losses import PinballLoss
from fuzzy_core.shards import add_results, map_in_threads

MIN_GRAM_ROWS = 1_000  # Of one product, which would otherwise cost less than adding its result.
MIN_BIN_SAMPLE = 16  # A rare bin's rows are oversampled until a sample holds about this many.
PINBALL_HESSIAN_FLOOR = 0.5  # Times the squared gradient, since rows far from the quantile have no curvature.
MAX_CACHE_BYTES = 2**28  # Of a shard's cached derivatives.
MAX_SUM = 2.0**62
Sums = tuple[np.ndarray, ...]
NO_ROWS = np.empty(0, np.float32)


class Block(NamedTuple):
    """Arrays by [row] are float32. The last two are empty unless rows were merged or sampled."""

    bins: np.ndarray  # uint8 [column, row]
    targets: np.ndarray
    weights: np.ndarray  # With a mean of 1 over the table's rows.
    uniforms: np.ndarray  # Each row's random number, for samples.
    rarities: np.ndarray  # One over the row count of the row's rarest bin.
    counts: np.ndarray = NO_ROWS  # The table's rows that it stands for.
    square_factors: np.ndarray = NO_ROWS  # The variance of its gradient, over the square of that.

    @classmethod
    def concatenate(cls, blocks: Sequence[Block]) -> Block:
        return cls(*(np.concatenate(parts, axis=-1) for parts in zip(*blocks, strict=True)))

    def select_rows(self, rows: slice | np.ndarray) -> Block:
        if isinstance(rows, slice):
            return Block(*(part[..., rows].copy() for part in self))
        return Block(*(part.take(rows, axis=-1) if part.size else part for part in self))

    def get_multiplicities(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `counts` and `square_factors`, also where they are all 1."""
        return (self.counts, self.square_factors) if self.counts.size else (np.ones_like(self.weights),) * 2

    def compute_variances(self, gradient: np.ndarray) -> np.ndarray:
        return np.square(gradient) * self.square_factors if self.counts.size else np.square(gradient)


class Scorer(NamedTuple):
    """A model as a shard reads it."""

    intercepts: np.ndarray  # float32 [output]
    columns: np.ndarray  # Those with a main effect.
    tables: np.ndarray  # float32 [output, bin]
    interactions: PackedPremises
    weights: np.ndarray  # float32 [output, interaction]
    digest: bytes  # Of all the above.

    @classmethod
    def from_design(cls, design: Design, weights: np.ndarray) -> Scorer:
        premises = design.interactions
        parts = weights[:, 0], design.compute_tables(weights), weights[:, design.main_count :]
        intercepts, tables, interaction_weights = (np.ascontiguousarray(part, np.float32) for part in parts)
        digest = sha256(b"".join(part.tobytes() for part in (intercepts, tables, interaction_weights, *premises)))
        columns = np.array(list(design.blocks), np.int64)
        return cls(intercepts, columns, tables, premises, interaction_weights, digest.digest())


class Sampling(NamedTuple):
    """Importance sampling of each output's rows, in proportion to their Hessian and to the size of their gradient."""

    hessian_factors: np.ndarray  # By [output].
    gradient_factors: np.ndarray
    mean_rate: float
    phase: float = 0.0  # Added to each row's random number, for a different sample.

    def compute_rates(self, block: Block, gradient: np.ndarray, hessian: np.ndarray, outputs: slice) -> np.ndarray:
        """Return each row's probability, which may exceed 1, of being in one sample for these `outputs`."""
        rates = hessian[outputs] * self.hessian_factors[outputs, None]
        rates += np.abs(gradient[outputs]) * self.gradient_factors[outputs, None]
        boosts = np.maximum(block.rarities * np.float32(MIN_BIN_SAMPLE / self.mean_rate), 1)
        return (rates[0] if len(rates) == 1 else rates.sum(axis=0)) * boosts

    def iter_samples(self, block: Block, gradient: np.ndarray, hessian: np.ndarray) -> Iterator[Sample]:
        """Yield a sample of the block for each output."""
        uniforms = block.uniforms + np.float32(self.phase)
        uniforms -= np.floor(uniforms)
        for output in range(len(gradient)):
            if self.mean_rate == np.inf:
                yield Sample(block.bins, gradient[output], hessian[output], slice(None))
            else:
                rates = self.compute_rates(block, gradient, hessian, slice(output, output + 1))
                rows = np.flatnonzero(uniforms < rates)
                factors = 1 / np.minimum(rates[rows], 1)
                bins = block.bins.take(rows, axis=1)
                yield Sample(bins, gradient[output, rows] * factors, hessian[output, rows] * factors, rows, factors)


class Sample(NamedTuple):
    """Some of a block's rows. Their derivatives are multiplied by `factors`, the inverse probabilities."""

    bins: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    rows: np.ndarray | slice
    factors: np.ndarray | float = 1.0


class Derivatives(NamedTuple):
    """A model's loss on a block. Arrays are by [output, row], and include the rows' weights."""

    loss: np.ndarray
    gradient: np.ndarray  # The negative one.
    hessian: np.ndarray  # Its diagonal.


@dataclass(frozen=True)
class Shard:
    """Its `sum_*` methods take one block. `sum_blocks` adds one of them over the shard."""

    response: Response
    offsets: np.ndarray  # Each column's first bin.
    thread_count: int
    blocks: Sequence[Block]
    leading_rows: Block  # Those before the first block, which belong to a block of an earlier shard.
    # By a block's id: the last model's digest and derivatives, since several passes in a row use one model.
    _cache: dict[int, tuple[bytes, Derivatives]] = field(default_factory=dict, init=False)

    def sum_blocks(self, method: Callable[..., Sums], *args: Any) -> _Total:
        def sum_block(block: Block) -> Sums:
            parts, unit = method(self, block, *args), float(self.response.unit)
            integers = tuple(np.empty(np.shape(part), np.int64) for part in parts)
            for part, out in zip(parts, integers, strict=True):
                kernels.round_to_integers(np.ravel(part), unit, MAX_SUM, out.reshape(-1))
            return integers

        def sum_run(blocks: Sequence[Block]) -> _Total:
            return reduce(add_results, (_Total(sum_block(block)) for block in blocks), _Total())

        runs = [self.blocks[index :: self.thread_count] for index in range(min(self.thread_count, len(self.blocks)))]
        return reduce(add_results, map_in_threads(sum_run, runs, self.thread_count), _Total())

    def _compute_scores(self, block: Block, scorer: Scorer) -> np.ndarray:
        """Return the raw scores by [output, row]."""
        scores = kernels.add_main_effects(block.bins, self.offsets, scorer.columns, scorer.tables, scorer.intercepts)
        kernels.add_interactions(block.bins, scorer.interactions, scorer.weights, scores)
        return scores

    def _differentiate_scores(self, block: Block, scores: np.ndarray) -> Derivatives:
        loss = self.response.loss
        losses, gradient, hessian = loss.compute_loss_and_derivatives(block.targets, scores)
        floor = (
            PINBALL_HESSIAN_FLOOR if isinstance(loss, PinballLoss) else TUNING.hessian_floor * loss.is_classification
        )
        if floor:
            squares = np.square(gradient)
            squares *= np.float32(floor)
            np.maximum(hessian, squares, out=hessian)
        if loss.is_classification:  # Rows that are all but certain would otherwise make dropping their rule look free.
            means = self.response.means[:, None]
            np.maximum(hessian, (TUNING.min_hessian_share * means * (1 - means)).astype(np.float32), out=hessian)
        gradient *= -block.weights
        hessian *= block.weights
        # The limit keeps a diverged trial from overflowing the total.
        limit = 2.0**10 * float(block.weights.sum() if block.counts.size else len(block.weights)) + 2.0**20
        return Derivatives(np.fmin((losses * block.weights).sum(dtype=float), limit), gradient, hessian)

    def _compute_derivatives(self, block: Block, scorer: Scorer) -> Derivatives:
        cached = self._cache.get(id(block))
        if cached and cached[0] == scorer.digest:
            return cached[1]
        derivatives = self._differentiate_scores(block, self._compute_scores(block, scorer))
        if cached or (len(self._cache) + 1) * 2 * derivatives.gradient.nbytes <= MAX_CACHE_BYTES:
            self._cache[id(block)] = scorer.digest, derivatives
        return derivatives

    def compute_baseline_derivatives(self, block: Block) -> Sums:
        """Return the lifts, which for a mean are the excess over it, and the Hessian, under the baseline alone."""
        baselines = self.response.compute_baseline().astype(np.float32)
        return self._differentiate_scores(block, np.repeat(baselines[:, None], len(block.targets), axis=1))[1:]

    def _sum_by_bin(self, block: Block, amounts: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        columns = np.arange(len(block.bins)) if columns is None else columns
        return kernels.sum_by_bin(block.bins, self.offsets, columns, amounts)

    def _iter_samples(self, block: Block, scorer: Scorer, sampling: Sampling) -> Iterator[Sample]:
        return sampling.iter_samples(block, *self._compute_derivatives(block, scorer)[1:])

    def sum_marginals(self, block: Block) -> Sums:
        """Return row counts by [bin], weights by [bin], and lifts by [output, bin]."""
        lifts, _ = self.compute_baseline_derivatives(block)
        sums = self._sum_by_bin(block, np.vstack([block.get_multiplicities()[0], block.weights, lifts]))
        return sums[0], sums[1], sums[2:]

    def sum_losses(self, block: Block, scorers: Sequence[Scorer]) -> Sums:
        return (np.array([self._compute_derivatives(block, scorer).loss for scorer in scorers]),)

    def sum_gradient(self, block: Block, scorer: Scorer, is_needed: np.ndarray) -> Sums:
        """Return the loss, and the negative gradient by [output, bin] and by [output, interaction] if `is_needed`."""
        loss, gradient, _ = self._compute_derivatives(block, scorer)
        columns = scorer.columns if 0 in scorer.columns[:1] else np.append(0, scorer.columns)
        interaction_sums = kernels.sum_firing(block.bins, scorer.interactions, gradient, 0, is_needed)
        return loss, self._sum_by_bin(block, gradient, columns), interaction_sums

    def sum_histograms(self, block: Block, scorer: Scorer) -> Sums:
        """Return the loss, and sums of the negative gradient g and the Hessian h.

        They are g, h and g^2 by [statistic, output, bin]; and |g| by [output].
        """
        loss, gradient, hessian = self._compute_derivatives(block, scorer)
        sums = self._sum_by_bin(block, np.vstack([gradient, hessian, block.compute_variances(gradient)]))
        return loss, sums.reshape(3, len(gradient), -1), np.abs(gradient).sum(axis=1)

    def sum_parent_histograms(self, block: Block, scorer: Scorer, sampling: Sampling, parents: PackedPremises) -> Sums:
        """Return g and h times each parent's firing, by [output, parent, bin, (g, h)]."""
        sums = np.zeros((len(scorer.intercepts), len(parents.terms), self.offsets[-1], 2), np.float32)
        for out, sample in zip(sums, self._iter_samples(block, scorer, sampling), strict=True):
            amounts = np.array([sample.gradient, sample.hessian], np.float32)
            for span, firing in kernels.fire_chunks(sample.bins, parents):
                kernels.add_parent_histograms(sample.bins, span.start, self.offsets, firing, amounts, out)
        return (sums,)

    def sum_cases(self, block: Block, masks: PackedPremises) -> Sums:
        """Return the row count, the weight, each output's lift and its variance, by [statistic, premise]."""
        lifts, _ = self.compute_baseline_derivatives(block)
        amounts = np.vstack([block.get_multiplicities()[0], block.weights, lifts, block.compute_variances(lifts)])
        return (kernels.sum_firing(block.bins, masks, amounts),)

    def sum_pool(
        self, block: Block, scorer: Scorer, sampling: Sampling, pool: PackedPremises, interactions: PackedPremises
    ) -> Sums:
        """Return the Hessian by [output, feature, feature] on a sample, and exact sums for each interaction f.

        Those are g * f, h * f^2 and g^2 * f^2, by [statistic, output, interaction].
        """
        _, gradient, hessian = self._compute_derivatives(block, scorer)
        amounts = np.vstack([gradient, hessian, block.compute_variances(gradient)])
        sums = kernels.sum_firing(block.bins, interactions, amounts, 2 * len(gradient))
        grams = np.zeros((len(gradient), len(pool.terms), len(pool.terms)), np.float32)
        for gram, sample in zip(grams, sampling.iter_samples(block, gradient, hessian), strict=True):
            _add_gram(sample.bins, pool, sample.hessian, gram)
        return grams, sums.reshape(3, len(gradient), -1)

    def sum_information(self, block: Block, scorer: Scorer, sampling: Sampling, pool: PackedPremises) -> Sums:
        """Return the Hessian and the covariance of the gradient, each by [output, feature, feature]."""
        grams = np.zeros((2, len(scorer.intercepts), len(pool.terms), len(pool.terms)), np.float32)
        square_factors = block.get_multiplicities()[1]
        for output, sample in enumerate(self._iter_samples(block, scorer, sampling)):
            variances = np.square(sample.gradient) / sample.factors * square_factors[sample.rows]
            _add_gram(sample.bins, pool, sample.hessian, grams[0, output])
            _add_gram(sample.bins, pool, variances, grams[1, output])
        return tuple(grams)

    def sum_slope_statistics(
        self,
        block: Block,
        scorer: Scorer,
        sampling: Sampling,
        cofactors: PackedPremises,
        coefficients: np.ndarray,
        slope_spans: Sequence[tuple[int, int, int]],
    ) -> Sums:
        """Return what scores any placement of words: for each column, sums by [output, bin, slope, slope + 2].

        Interactions multiply a slope between two words by S, which is `coefficients` [output, slope, cofactor] times
        the firing of `cofactors`. The last axis has h * S * S' for each slope S', then h * S, then g * S.
        `slope_spans` has each column, with the start and the stop of its slopes.
        """
        sums = tuple(
            np.zeros((len(coefficients), np.diff(self.offsets)[column], stop - start, stop - start + 2))
            for column, start, stop in slope_spans
        )
        for output, (bins, gradient, hessian, *_) in enumerate(self._iter_samples(block, scorer, sampling)):
            for span, firing in kernels.fire_chunks(bins, cofactors):
                slopes = coefficients[output] @ firing
                for out, (column, start, stop) in zip(sums, slope_spans, strict=True):
                    kernels.add_slope_sums(
                        bins[column, span], slopes[start:stop], gradient[span], hessian[span], out[output]
                    )
        return sums


@dataclass(frozen=True)
class _Total:
    """Integer sums, or nothing for a shard without a block."""

    sums: Sums = ()

    def __add__(self, other: _Total) -> _Total:
        return _Total(add_results(self.sums, other.sums) if self.sums and other.sums else self.sums or other.sums)


class Whitening(NamedTuple):
    """Ramps from one anchor are nearly collinear, so a float32 Hessian is summed over whitened features."""

    factors: dict[tuple[int, int], np.ndarray]  # By the start and the stop of each column's main effect.

    @classmethod
    def from_design(cls, design: Design) -> tuple[Whitening, PackedPremises]:
        """Also return the whitened features."""
        space, factors = design.space, {}
        lookups = np.zeros((design.main_count, MAX_BINS), np.float32)
        columns = np.zeros(design.main_count, np.int64)
        lookups[0] = 1
        for column, block in design.blocks.items():
            original, weights = design.lookups[column], space.bin_weights[space.spans[column]]
            moments = original * (weights / weights.sum() + 1e-4) @ original.T
            factor = np.linalg.cholesky(moments + np.diag(1e-9 * moments.diagonal() + 1e-12))
            lookups[block, : len(weights)] = dtrtrs(factor, original, lower=1)[0]
            columns[block], factors[block.start, block.stop] = column, factor
        interactions = design.interactions
        terms = np.full((len(design.features), interactions.terms.shape[1]), -1)
        terms[: design.main_count, 0] = np.arange(design.main_count)
        terms[design.main_count :] = np.where(interactions.terms < 0, -1, interactions.terms + design.main_count)
        forms = np.vstack([np.zeros((design.main_count, 3)), interactions.forms])
        return cls(factors), PackedPremises(
            np.vstack([lookups, interactions.lookups]), np.append(columns, interactions.columns), forms, terms
        )

    def restore_gram(self, grams: np.ndarray) -> np.ndarray:
        """Return `grams` [output, feature, feature] in the design's features."""
        grams = grams.copy()
        for (start, stop), factor in self.factors.items():
            grams[:, start:stop] = factor @ grams[:, start:stop]
            grams[:, :, start:stop] = grams[:, :, start:stop] @ factor.T
        return grams


def _add_gram(bins: np.ndarray, premises: PackedPremises, row_weights: np.ndarray, gram: np.ndarray) -> None:
    for _, firing in kernels.fire_chunks(bins, premises, np.sqrt(row_weights, dtype=np.float32), MIN_GRAM_ROWS):
        gram += firing @ firing.T
