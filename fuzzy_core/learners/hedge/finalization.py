"""From the search's best individual to saved rule bases: the chosen one, and smaller ones for the front."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.linalg import null_space

from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.learners.hedge.counting import CaseCounts
from fuzzy_core.learners.hedge.decoding import Entry, ScorecardDecoder
from fuzzy_core.learners.hedge.forward_selection import SearchState, estimate_ridges
from fuzzy_core.learners.hedge.params import TUNING
from fuzzy_core.learners.hedge.refit import balance_baseline, refit_weights
from fuzzy_core.learners.hedge.selection import Pool, PoolSums, Selector
from fuzzy_core.learners.hedge.shard import Shard, Whitening
from fuzzy_core.learners.hedge.solver import fit_weights, invert_hessians
from fuzzy_core.learners.hedge.task import Task
from fuzzy_core.learners.hedge.terms import (
    INTERCEPT,
    Design,
    Feature,
    Individual,
    Kind,
    Term,
    collect_terms,
    list_knots,
)
from fuzzy_core.losses import PinballLoss
from fuzzy_core.model.rule_base import Line, MainEffect, Rule, RuleBase

FRONT_SHARES = (0.6, 0.35, 0.15)  # Of the chosen model's lines.
MAX_PASSES = 16
TOLERANCE = 0.02  # The chi-squared that a further pass must promise, or
RELATIVE_TOLERANCE = 1e-5  # this share of the loss, but at most
WEIGHT_TOLERANCE = 0.005  # this chi-squared for each weight.
ROUGH_FACTOR = (
    100  # Multiplies the tolerance of the fit that decides the constraints, which is a smaller model's only fit.
)
INFORMATION_SAMPLE_SCALE = 2


class FittedModel(NamedTuple):
    """An individual with final weights. Arrays with two feature axes are by [output, feature, feature]."""

    decoder: ScorecardDecoder
    individual: Individual
    covariances: tuple[np.ndarray, np.ndarray]  # Under the model, and robust to its errors (Huber 1967; White 1980).
    inverses: np.ndarray  # Of the Hessian.
    freedom: np.ndarray  # The same within the constraints, so it spans the directions in which the weights are free.
    ridge: float

    def compute_errors(self, contrasts: np.ndarray, outputs: int | slice = slice(None)) -> np.ndarray:
        """Return the standard errors by [output, contrast]: the larger of the two estimates."""
        variances = [((contrasts @ covariance[outputs]) * contrasts).sum(axis=-1) for covariance in self.covariances]
        return np.sqrt(np.maximum(np.maximum(*variances), 0))


def finalize_models(task: Task, data: Dataset, state: SearchState) -> list[RuleBase]:
    """Return the chosen rule base, and then smaller ones."""
    residuals = task.compute_residuals(state.individual)
    pool = Pool(task, residuals, PoolSums.collect(task, residuals, []), state.ridges)
    selector = Selector(pool, state.line_price, task.main_covariances)
    selector.select(task.max_lines, task.settings.max_rules, can_add=False)
    individuals = [selector.get_individual()]
    line_count = task.space.count_lines(individuals[0].features)
    for share in FRONT_SHARES:
        selector.select(max(round(share * line_count), 1), task.settings.max_rules, can_add=False)
        if 1 < len(selector.list_active_features()) < len(individuals[-1].features):
            individuals.append(selector.get_individual())
    return _Finalizer(task, data).create_rule_bases(individuals)


class _Finalizer:
    def __init__(self, task: Task, data: Dataset) -> None:
        self._task, self._data, self._response = task, data, task.table.response
        self._is_quantile = isinstance(task.loss, PinballLoss)

    def create_rule_bases(self, individuals: Sequence[Individual]) -> list[RuleBase]:
        """The first loses whatever the exact counts show to be misleading. Any other with such a part is left out."""
        models = [self._fit_model(individual, index > 0) for index, individual in enumerate(individuals)]
        bases: list[RuleBase] = []
        while models:
            drafts = [self._create_draft(model) for model in models]
            counts = CaseCounts(drafts, self._data, self._response)
            # A few extreme rows must not veto an effect that holds for all the others.
            is_clipped = self._response.clips_targets
            evidence = CaseCounts(drafts, self._data, self._response, True) if is_clipped else counts
            retry = []
            for model, draft in zip(models, drafts, strict=True):
                base, entries = self._create_rule_base(model, counts.fill_lines(draft))
                base = self._refit_rule_base(model, base, entries)
                if not (misleading := self._find_misleading(model, evidence.fill_base(base))):
                    bases.insert(len(bases) * (model is not models[0]), counts.fill_base(base))
                elif model is models[0]:
                    weights = {feature: column.copy() for feature, column in model.individual.to_columns().items()}
                    for feature, output in misleading:
                        weights[feature][output] = 0
                    retry.append(self._fit_model(Individual.from_columns(weights), False))
            models = retry
        return bases

    def _add_special_lines(self, individual: Individual) -> Individual:
        """Give missing values and special codes weights of their own, since their lines are printed with intervals."""
        space, weights = self._task.space, individual.to_columns()
        for column, block in Design(space, individual.features).blocks.items():
            is_used = individual.weights[:, block].any(axis=1)
            for index in () if column in self._task.constraints.fixed_words else space.special_bins[column]:
                feature = Feature(Kind.MAIN, (Term(column, members=(index,)),))
                weights[feature] = np.where(weights.get(feature, 0) != 0, weights.get(feature, 0), 1e-12 * is_used)
        return Individual.from_columns(weights)

    def _fit_model(self, individual: Individual, is_front: bool) -> FittedModel:
        """Fit the weights. Words are tied where an effect would turn without evidence, or against `monotone`."""
        task, (features, weights) = self._task, self._add_special_lines(individual)
        space = task.space
        if task.constraints.curve == "s":
            space = space.apply_s_curves(
                {column: list_knots(terms) for column, terms in collect_terms(features).items()}
            )
        design = Design(space, features)
        decoder = ScorecardDecoder(design, task.constraints)
        bounds = np.multiply.outer([-np.inf, np.inf], np.ones(weights.shape))
        task.constraints.restrict_bounds(task.space, self._response, features, bounds)
        is_free = (weights != 0) & (bounds[0] < bounds[1])
        is_free[:, 0] = True
        weights, (whitening, premises) = np.clip(weights, *bounds), Whitening.from_design(design)
        residuals = task.compute_residuals(Individual(features, weights))
        sampling = task.plan_sampling(residuals, INFORMATION_SAMPLE_SCALE)
        sums = task.table.compute_total(Shard.sum_information, residuals.scorer, sampling, premises)
        grams, scatters = map(whitening.restore_gram, sums)
        ridges, dispersions = estimate_ridges(task, residuals), residuals.dispersions[:, None, None]
        ridge = design.compute_ridge(ridges)
        inverses = invert_hessians(grams + ridge, is_free)
        tolerance = min(RELATIVE_TOLERANCE * residuals.loss, WEIGHT_TOLERANCE * is_free.sum() * dispersions.mean())
        tolerance = max(tolerance, TOLERANCE * dispersions.mean())
        weights = fit_weights(task, design, weights, inverses, ridge, tolerance * ROUGH_FACTOR, MAX_PASSES).weights
        covariances = inverses * dispersions, inverses @ (scatters + ridge * dispersions) @ inverses
        model = FittedModel(decoder, Individual(features, weights), covariances, inverses, inverses.copy(), ridges[0])
        self._constrain_weights(model, design, bounds)
        while not is_front:
            weights[:] = fit_weights(task, design, weights, model.freedom, ridge, tolerance, MAX_PASSES).weights
            if not self._constrain_weights(model, design, bounds):
                break
        return model

    def _constrain_weights(self, model: FittedModel, design: Design, bounds: np.ndarray) -> bool:
        """Impose the constraints that the weights violate, in place. Return whether there were any."""
        was_changed = False
        for output, (weights, freedom) in enumerate(zip(model.individual.weights, model.freedom, strict=True)):
            while True:
                clipped = np.clip(weights, *bounds[:, output])
                constraints = [
                    (np.eye(1, len(weights), i)[0], clipped[i])
                    for i in np.flatnonzero(np.abs(clipped - weights) > 1e-9)
                ]
                constraints += [(step, 0.0) for step in self._find_unsupported_steps(model, design, output)]
                has_effect = False
                for contrast, value in constraints:
                    direction = freedom @ contrast
                    if (variance := direction @ contrast) > 1e-7 * (contrast @ model.inverses[output] @ contrast):
                        weights -= direction * ((contrast @ weights - value) / variance)
                        freedom -= np.outer(direction, direction) / variance
                        has_effect = was_changed = True
                if not has_effect:
                    break
        return was_changed

    def _find_unsupported_steps(self, model: FittedModel, design: Design, output: int) -> list[np.ndarray]:
        """Return the contrasts between neighboring words that must be 0: of each column, those of its weakest turn."""
        weights, contrasts = model.individual.weights[output], []
        for column, layout in model.decoder.main_effects.items():
            sign, values = self._task.constraints.monotone[column], layout.values[: layout.ordered_count]
            if sign and not layout.ordered_count:  # The user's words need not be a partition.
                values = np.zeros((design.space.grids[column].missing_bin, len(weights)))
                values[:, design.blocks[column]] = design.lookups[column][:, : len(values)].T
            steps = np.diff(values, axis=0)
            steps = steps[np.abs(steps @ weights) > 1e-7]
            runs = [(rises, np.array(list(run))) for rises, run in groupby(steps, lambda step: step @ weights > 0)]
            if sign:
                runs = [(rises, run) for rises, run in runs if rises != (sign > 0)]
            if len(runs) > (not sign):
                totals = np.array([run.sum(axis=0) for _, run in runs])
                scores = np.abs(totals @ weights) / (model.compute_errors(totals, output) + 1e-300)
                if sign or scores.min() < TUNING.min_reversal_z:
                    contrasts += list(runs[scores.argmax() if sign else scores.argmin()][1])
        return contrasts

    def _create_draft(self, model: FittedModel) -> RuleBase:
        """Return a rule base with every premise and line of the model, to be counted."""
        decoder, names = model.decoder, [grid.column.name for grid in self._task.space.grids]
        effects = [
            MainEffect(names[column], tuple(map(Line, layout.conditions)), 0)
            for column, layout in decoder.main_effects.items()
        ]
        premises = [(line.condition,) for effect in effects for line in effect.lines if line.condition]
        rules = tuple(
            Rule(conditions, 0, 0.0) for conditions in (*premises, *(e.conditions for e in decoder.interactions))
        )
        base = self._response.create_empty_base(self._task.constraints.curve)
        return replace(
            base, rules=rules, words=decoder.words, main_effects=tuple(effects), pair_tables=tuple(decoder.pair_tables)
        )

    def _to_saved_units(self, values: np.ndarray, extra_decimals: int = 0) -> list[Any]:
        """Return `values` [output, item] as rounded lists by [item][output]."""
        return ((values * self._response.raw_scale).round(self._response.decimals + extra_decimals) + 0.0).T.tolist()

    def _create_rule_base(self, model: FittedModel, draft: RuleBase) -> tuple[RuleBase, list[Entry]]:
        """Return the rule base in reading order, and each rule's entry. `draft` has the lines' counts."""
        weights = model.individual.weights
        baselines, ranked = weights[:, 0] + self._response.raw_shift / self._response.raw_scale, []
        for (column, layout), effect in zip(model.decoder.main_effects.items(), draft.main_effects, strict=True):
            shares, values = np.array([line.share for line in effect.lines]), weights @ layout.values.T
            reference = layout.reference
            if reference is None:  # The rows on which no line holds can have no rule.
                reference = len(shares) - 1 if layout.conditions[-1] is None else int(shares.argmax())
            errors = self._to_saved_units(model.compute_errors(layout.values - layout.values[reference]), 1)
            lines = tuple(replace(line, errors=tuple(row)) for line, row in zip(effect.lines, errors, strict=True))
            baselines += values[:, reference]
            importance = float((np.square(values - (values @ shares)[:, None]) @ shares).sum())
            ranked.append((-importance, column, MainEffect(effect.column, lines, reference)))
        ranked.sort(key=lambda item: item[:2])
        entries = model.decoder.list_entries({column: effect.reference for _, column, effect in ranked})
        contrasts = np.array([entry.contrast for entry in entries]).reshape(-1, weights.shape[1])
        effects, errors = (
            self._to_saved_units(weights @ contrasts.T),
            self._to_saved_units(model.compute_errors(contrasts), 1),
        )
        saved = [
            (rule, entry)
            for entry, *figures in zip(entries, effects, errors, strict=True)
            for rule in self._create_rules(draft, entry, *figures)
        ]
        saved.sort(key=lambda item: -abs(item[0].weight) if item[0].kind == "interaction" else -np.inf)
        base = replace(draft, rules=tuple(rule for rule, _ in saved), main_effects=tuple(item[2] for item in ranked))
        (starts,) = self._to_saved_units(baselines[:, None])
        return base.set_baselines(starts).drop_empty_tables(), [entry for _, entry in saved]

    def _create_rules(
        self, base: RuleBase, entry: Entry, effects: Sequence[float], errors: Sequence[float]
    ) -> Iterator[Rule]:
        """Yield a rule for each output on which the entry has an effect, or is pinned."""
        pins = {pin.output: pin for pin in self._task.constraints.pins.get(entry.feature or INTERCEPT, ())}
        for output, (effect, error) in enumerate(zip(effects, errors, strict=True)):
            if (pin := pins.get(output)) and pin.weight is not None:
                rule = Rule(entry.conditions, int(pin.sign > 0), 0.0, fixed=True, pinned=True, kind=entry.kind)
                yield base.set_effect(rule, output, pin.sign * float(pin.weight))
            elif effect or pin:
                rule = Rule(entry.conditions, 0, 0.0, pinned=bool(pin), kind=entry.kind, error=error)
                yield base.set_effect(rule, output, effect)

    def _refit_rule_base(self, model: FittedModel, base: RuleBase, entries: Sequence[Entry]) -> RuleBase:
        """Balance a numeric target on its raw values.

        If the search saw it clipped or smoothed, refit it first, with its tables held to the same shape.
        """
        if not (self._is_quantile or self._response.clips_targets) or not entries:
            return balance_baseline(base, self._data, self._response)
        is_tied = np.array([rule.kind != "interaction" and not rule.pinned for rule in base.rules])
        contrasts = np.array([entry.contrast for entry in entries])[is_tied]
        covariance = contrasts @ model.freedom[0] @ contrasts.T
        scales = np.sqrt(np.abs(covariance.diagonal())) + 1e-300
        ties = null_space(covariance / np.outer(scales, scales), 1e-9).T / scales @ np.eye(len(entries))[is_tied]
        grids, signs = self._task.space.grids, self._task.constraints.monotone
        monotone = {grid.column.name: int(sign) for grid, sign in zip(grids, signs, strict=True)}
        return refit_weights(base, self._data, self._response, model.ridge / 4, ties, monotone)

    def _find_misleading(self, model: FittedModel, base: RuleBase) -> list[tuple[Feature, int | slice]]:
        """Return the features, each with its outputs, whose effect the counted rates beside it contradict.

        The rates beside a quantile's effects are means, which say nothing against them.
        """
        features = {entry.conditions: entry.feature for entry in model.decoder.interactions}
        misleading: list[tuple[Feature, int | slice]] = []
        for rule in base.rules:
            if rule.kind == "interaction" and not rule.pinned and (feature := features[rule.conditions]):
                is_minority = 0 < 2 * rule.cases <= base.rows and (rule.share or 0) <= 0.5
                lifts = [(rule.rate or 0) - base.prior[rule.label]]
                if not base.target:
                    lifts.append(rule.correct / max(rule.cases, 1) - self._data.class_counts[rule.label] / base.rows)
                if not is_minority or not (self._is_quantile or all(lift * rule.weight > 0 for lift in lifts)):
                    misleading.append((feature, base.get_effect(rule)[0]))
        for effect in () if self._is_quantile else base.main_effects:
            shares = np.array([line.share for line in effect.lines])
            rates = np.array([line.rates or base.prior for line in effect.lines])[:, -base.output_count :]
            covariance = shares @ (base.get_line_effects(effect) * (rates - shares @ rates / shares.sum())).sum(axis=1)
            own = [
                f
                for f in model.individual.features
                if f.kind == Kind.MAIN and self._task.space.grids[f.columns[0]].column.name == effect.column
            ]
            if covariance < 0 and not any(feature in self._task.constraints.pins for feature in own):
                misleading += [(feature, slice(None)) for feature in own]
        return misleading
