"""Evaluate a generation of word genomes on the shards: run IFRG for each, then score its rules.

The genomes are partitioned across the shards, which run IFRG from the global histograms as far as those suffice.
One-condition rules are summed and selected for a batch of genomes at a time. Longer rules need a generator per genome,
and rounds of sums over all rows.

Three-condition rules are pruned by the Bonferroni inequalities. For degrees a, b and c in [0, 1], and S the firing sum
over one class,

    S(ab) + S(ac) - S(a)  <=  S(abc)  <=  S(ab)        and likewise for the other pairs.

The upper bound limits a class's support, and the other classes' lower bounds limit its confidence. The result equals
that of an exhaustive search, but only about one triple in a thousand needs a pass over the rows.

In the bounding kernels, `terms` is by [pair, 2], `sums` by [pair, class], `term_sums` by [term, class] and `thresholds`
by [class]; ab, ac and bc are pair indices. `common.extension_sums` documents the other arguments.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from fuzzy_core.dataset.binning import BinnedRows, get_class_histograms
from fuzzy_core.dataset.dataset import BinnedDataset
from fuzzy_core.fuzzy_sets.partitions import GenomeDecoder
from fuzzy_core.fuzzy_sets.vocabulary import FULL_MEMBERSHIP, pad_bins
from fuzzy_core.learners.common.extension_sums import (
    RuleArrays,
    compute_extension_sums,
    compute_pair_histograms,
    extend_from_pair_histograms,
)
from fuzzy_core.learners.common.ifrg_generator import (
    IFRGGenerator,
    IFRGParams,
    compute_certainty_factors,
    score_rules,
    select_best_rules,
)
from fuzzy_core.learners.common.winner_rule import MARGIN_UNIT, compact_indices, count_winner_hits
from fuzzy_core.learners.common.word_search import MAX_INDIVIDUALS_PER_CALL
from fuzzy_core.numerics import kernel, reordering_kernel
from fuzzy_core.shards import partition_across_shards

TRIPLE_BLOCK_ROWS = 1024  # A block's sum of three-degree products, each at most 2^21, fits in a uint32.
MAX_TRIPLES_PER_PARENT = 64  # Above this, histograms of all of a parent's extensions are cheaper.
MAX_TRIPLES = 2_000_000
BOUND_TOLERANCE = 1e-9  # Rounding error must not prune a rule that ties with the threshold.

TERMS_PER_BATCH = 2**15  # Genomes times terms that are decoded at a time, sized for the CPU cache.
MAX_PAIR_HISTOGRAM_BYTES = 2**27
MIN_PAIR_HISTOGRAM_ROWS = 2_000  # Below this, scanning the rows is cheaper than building pair histograms.
TRIPLE_BATCH_SIZE_RANGE = (2_048, 32_768)  # Small at first, because each batch raises the thresholds for the next.


class TripleQueue:
    """The three-condition rules that remain to be summed, each stored as the pair indices (ab, ac, bc)."""

    def __init__(self, generator: IFRGGenerator) -> None:
        (singles, single_sums), (terms, sums) = generator.levels
        order = np.lexsort(terms.T[::-1])
        self._terms = terms[order]
        self._sums = sums[order]
        self._term_sums = np.zeros((singles.max() + 1, sums.shape[1]), np.int64)
        self._term_sums[singles[:, 0]] = single_sums
        self._by_confidence = generator.params.criterion == "product"
        self._pairs = np.empty((0, 3), np.int64)

    def try_enumerate(self, parents: np.ndarray, thresholds: np.ndarray) -> bool:
        """Queue the extensions of `parents` that can reach `thresholds`. Return False if there are too many."""
        width = len(self._term_sums)
        indices = np.sort(np.searchsorted(self._terms @ [width, 1], parents @ [width, 1]))
        offsets = np.searchsorted(self._terms[:, 0], np.arange(width + 1))
        pairs = np.empty((min(MAX_TRIPLES_PER_PARENT * len(parents), MAX_TRIPLES), 3), np.int64)
        count = _join_pairs(
            indices, offsets, pairs, self._terms, self._sums, self._term_sums, thresholds, self._by_confidence
        )
        self._pairs = pairs[: max(count, 0)]
        return count >= 0

    def pop_best(self, count: int, thresholds: np.ndarray) -> np.ndarray:
        """Remove the `count` triples with the highest bounds that can reach `thresholds`, and return their terms."""
        ratio = _compute_bound_ratios(
            self._pairs, self._terms, self._sums, self._term_sums, thresholds, self._by_confidence
        )
        order = np.argsort(-ratio)[: np.count_nonzero(ratio)]
        selected = self._pairs[np.sort(order[:count])]
        self._pairs = self._pairs[np.sort(order[count:])]
        return np.column_stack([self._terms[selected[:, 0]], self._terms[selected[:, 1], 1]])


def compute_triple_sums(
    rows: BinnedRows, table: np.ndarray, term_columns: np.ndarray, triples: np.ndarray, until_fired: bool = False
) -> np.ndarray:
    """Return firing sums by [triple, class]. With `until_fired`, stop each triple at its first nonzero sum."""
    return _accumulate_triple_sums(
        rows.bins, rows.class_offsets, rows.weights, table, term_columns, triples, until_fired
    )


@kernel
def _compute_bound_ratio(
    ab: int,
    ac: int,
    bc: int,
    terms: np.ndarray,
    sums: np.ndarray,
    term_sums: np.ndarray,
    thresholds: np.ndarray,
    by_confidence: bool,
) -> float:
    """Return the upper bound of a triple's score divided by its class's threshold, or 0 if that is below 1."""
    a, b, c = terms[ab, 0], terms[ab, 1], terms[ac, 1]
    lower_sum = 0
    max_lower = 0
    for label in range(len(thresholds)):
        lower = _compute_lower_bound(sums[ab, label], sums[ac, label], sums[bc, label], term_sums, a, b, c, label)
        lower_sum += lower
        max_lower = max(max_lower, lower)
    ratio = 0.0
    for label in range(len(thresholds)):
        upper = min(sums[ab, label], sums[ac, label], sums[bc, label])
        if upper >= thresholds[label] and upper >= max_lower:
            score = float(upper)
            if by_confidence and thresholds[label] > 1:  # A threshold of 1 accepts any rule.
                lower = _compute_lower_bound(
                    sums[ab, label], sums[ac, label], sums[bc, label], term_sums, a, b, c, label
                )
                score *= upper / (upper + lower_sum - lower)
            ratio = max(ratio, score / thresholds[label])
    return ratio if ratio >= 1 - BOUND_TOLERANCE else 0.0


@kernel
def _compute_lower_bound(ab: int, ac: int, bc: int, term_sums: np.ndarray, a: int, b: int, c: int, label: int) -> int:
    """Return the Bonferroni lower bound of S(abc) in one class. Here ab, ac and bc are the pairs' sums."""
    return max(ab + ac - term_sums[a, label], ab + bc - term_sums[b, label], ac + bc - term_sums[c, label], 0)


@kernel
def _compute_bound_ratios(
    pairs: np.ndarray,
    terms: np.ndarray,
    sums: np.ndarray,
    term_sums: np.ndarray,
    thresholds: np.ndarray,
    by_confidence: bool,
) -> np.ndarray:
    """Apply `_compute_bound_ratio` to `pairs` by [triple, (ab, ac, bc)]."""
    ratios = np.empty(len(pairs))
    for index in range(len(pairs)):
        ab, ac, bc = pairs[index, 0], pairs[index, 1], pairs[index, 2]
        ratios[index] = _compute_bound_ratio(ab, ac, bc, terms, sums, term_sums, thresholds, by_confidence)
    return ratios


@kernel
def _join_pairs(
    parents: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
    terms: np.ndarray,
    sums: np.ndarray,
    term_sums: np.ndarray,
    thresholds: np.ndarray,
    by_confidence: bool,
) -> int:
    """Run Apriori's join: for each parent ab, merge the sorted pairs of a with those of b.

    Term t's pairs start at `offsets[t]`. Return the number of triples written to `out`, or -1 if it overflows.
    """
    count = 0
    for ab in parents:
        a, b = terms[ab, 0], terms[ab, 1]
        ac = ab + 1
        for bc in range(offsets[b], offsets[b + 1]):
            while ac < offsets[a + 1] and terms[ac, 1] < terms[bc, 1]:
                ac += 1
            if ac == offsets[a + 1]:
                break
            is_match = terms[ac, 1] == terms[bc, 1]
            if is_match and _compute_bound_ratio(ab, ac, bc, terms, sums, term_sums, thresholds, by_confidence):
                if count == len(out):
                    return -1
                out[count, 0], out[count, 1], out[count, 2] = ab, ac, bc
                count += 1
    return count


@kernel
def _accumulate_triple_sums(
    bins: np.ndarray,
    class_offsets: np.ndarray,
    row_weights: np.ndarray,
    table: np.ndarray,
    term_columns: np.ndarray,
    triples: np.ndarray,
    until_fired: bool,
) -> np.ndarray:
    """Return sums by [triple, class], from `triples` by [triple, 3]."""
    sums = np.zeros((len(triples), len(class_offsets) - 1), np.int64)
    degrees = np.empty((len(table), TRIPLE_BLOCK_ROWS), np.uint8)
    is_done = np.zeros(len(triples), np.bool_)
    loaded_starts = np.zeros(len(table), np.int64)  # The 1-based first row of the block that `degrees` holds, by term.
    for label in range(len(class_offsets) - 1):
        for start in range(class_offsets[label], class_offsets[label + 1], TRIPLE_BLOCK_ROWS):
            weights = row_weights[start : min(start + TRIPLE_BLOCK_ROWS, class_offsets[label + 1])]
            has_equal_weights = True
            for row in range(len(weights)):
                has_equal_weights &= weights[row] == weights[0]
            for index in range(len(triples)):
                if is_done[index]:
                    continue
                for position in range(3):
                    term = triples[index, position]
                    for row in range(len(weights) if loaded_starts[term] <= start else 0):
                        degrees[term, row] = table[term, bins[term_columns[term], np.uint64(start + row)]]
                    loaded_starts[term] = start + 1
                a, b, c = triples[index, 0], triples[index, 1], triples[index, 2]
                sums[index, label] += _sum_triple_block(degrees, a, b, c, weights, has_equal_weights)
                is_done[index] = until_fired and sums[index, label] > 0
    return sums


@kernel
def _sum_triple_block(degrees: np.ndarray, a: int, b: int, c: int, weights: np.ndarray, has_equal_weights: bool) -> int:
    """Return one block's weighted firing sum. The narrow casts let one vector instruction process 32 rows."""
    if has_equal_weights:
        fired = np.int32(0)
        for row in range(len(weights)):
            pair = np.int16(degrees[a, row] * degrees[b, row])
            fired = np.int32(fired + np.int32(pair) * np.int32(degrees[c, row]))
        return np.int64(np.uint32(fired)) * weights[0]
    weighted = 0
    for row in range(len(weights)):
        weighted += np.int64(np.int32(degrees[a, row] * degrees[b, row] * degrees[c, row])) * weights[row]
    return weighted


class TermTables(NamedTuple):
    """One genome's lookup tables by [term, bin]: the fuzzy memberships, and the crisp cells."""

    words: np.ndarray
    cells: np.ndarray


class ShardQuery(NamedTuple):
    """A request for `function(rows, tables, term_columns, rules)`, summed over the shards."""

    function: Callable[[BinnedRows, TermTables, np.ndarray, np.ndarray], Any]
    rules: np.ndarray


def _sum_extensions(
    rows: BinnedRows, tables: TermTables, term_columns: np.ndarray, parents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    sums, cells = (compute_extension_sums(rows, table, term_columns, parents) for table in tables)
    return sums, cells.sum(axis=1) > 0


def _sum_triples(rows: BinnedRows, tables: TermTables, term_columns: np.ndarray, triples: np.ndarray) -> np.ndarray:
    return compute_triple_sums(rows, tables.words, term_columns, triples)


def _find_occupied_triples(
    rows: BinnedRows, tables: TermTables, term_columns: np.ndarray, triples: np.ndarray
) -> np.ndarray:
    return compute_triple_sums(rows, tables.cells, term_columns, triples, until_fired=True).max(axis=1) > 0


def _generate_queries(generator: IFRGGenerator) -> Generator[ShardQuery, Any]:
    """Run `generator` to completion as a coroutine that yields queries and receives their results."""
    # Confidence has no threshold to prune by, and longer rules need every triple with enough support.
    can_bound = generator.params.max_conditions == 3 and generator.params.criterion != "confidence"
    triples = None
    while not generator.is_done:
        if can_bound and generator.parents.shape[1] == 2:
            triples = triples or TripleQueue(generator)
            if triples.try_enumerate(generator.unextended_rules, generator.score_thresholds):
                yield from _generate_triple_queries(generator, triples)
                return
        generator.add_extension_sums(*(yield ShardQuery(_sum_extensions, generator.parents)))


def _generate_triple_queries(generator: IFRGGenerator, triples: TripleQueue) -> Generator[ShardQuery, Any]:
    count, max_count = TRIPLE_BATCH_SIZE_RANGE
    while len(terms := triples.pop_best(count, generator.score_thresholds)):
        sums = yield ShardQuery(_sum_triples, terms)
        if len(qualified := np.flatnonzero(generator.meets_threshold(sums))):
            occupied = qualified[(yield ShardQuery(_find_occupied_triples, terms[qualified]))]
            generator.add_candidates(terms[occupied], sums[occupied])
        count = min(4 * count, max_count)
    generator.finalize()


def _get_next_query(queries: Generator[ShardQuery, Any], response: Any) -> ShardQuery | None:
    try:
        return queries.send(response)
    except StopIteration:
        return None


class RuleBases(NamedTuple):
    """The rule bases of several genomes, as subsets of one pool. The fields are arguments of `count_winner_hits`."""

    table: np.ndarray
    term_columns: np.ndarray
    rules: RuleArrays
    subsets: np.ndarray

    @classmethod
    def from_rules(cls, tables: np.ndarray, term_columns: np.ndarray, rules: RuleArrays, counts: np.ndarray) -> Self:
        """Pool `rules`, of which each genome has `counts` in a row, with the rows of `tables` that they use."""
        offsets = np.repeat(np.arange(len(tables)) * len(term_columns), counts)[:, None]
        table = tables.reshape(-1, tables.shape[2])
        used, terms = compact_indices(np.where(rules.terms < 0, -1, rules.terms + offsets), len(table))
        slots = np.arange(counts.max())
        subsets = np.where(slots < counts[:, None], (np.cumsum(counts) - counts)[:, None] + slots, -1)
        return cls(
            table.take(used, axis=0), term_columns[used % len(term_columns)], rules._replace(terms=terms), subsets
        )


@kernel
def _mark_occupied_cells(
    cells: np.ndarray, terms: np.ndarray, values: np.ndarray, bin_counts: np.ndarray, is_occupied: np.ndarray
) -> None:
    """Set `is_occupied` [genome, term] to whether each of `cells` [genome, column, word, 4] holds any of `values`.

    `terms` is by [column, word]. `values` is by [column, bin], and only its first `bin_counts` bins are read.
    """
    for genome in range(len(cells)):
        for column in range(terms.shape[0]):
            for word in range(terms.shape[1]):
                low, high = cells[genome, column, word, 1], cells[genome, column, word, 2]
                count = 0
                for bin_ in range(bin_counts[column] if low == low else 0):
                    count += (low <= values[column, bin_]) & (values[column, bin_] <= high)
                is_occupied[genome, terms[column, word]] = count > 0


@reordering_kernel
def _sum_occupied_terms(
    tables: np.ndarray,
    is_occupied: np.ndarray,
    term_columns: np.ndarray,
    histograms: np.ndarray,
    bin_counts: np.ndarray,
) -> np.ndarray:
    """Return firing sums by [genome, term, class], from `histograms` by [class, column, bin]. Unoccupied terms get 0.

    The sums are exact in float64: they are integers that still fit an int64 when multiplied by FULL_MEMBERSHIP^2.
    """
    sums = np.zeros((tables.shape[0], tables.shape[1], len(histograms)), np.int64)
    for genome in range(tables.shape[0]):
        for term in range(tables.shape[1]):
            column = term_columns[term]
            for label in range(len(histograms) if is_occupied[genome, term] else 0):
                weighted_sum = 0.0
                for bin_ in range(bin_counts[column]):
                    weighted_sum += histograms[label, column, bin_] * np.float64(np.int32(tables[genome, term, bin_]))
                sums[genome, term, label] = np.int64(weighted_sum) * (FULL_MEMBERSHIP * FULL_MEMBERSHIP)
    return sums


class WordShard:
    """A shard's rows, with the whole table's class weights per bin and, if not None, per pair of bins."""

    def __init__(
        self, rows: BinnedRows, decoder: GenomeDecoder, histograms: np.ndarray, pair_histograms: np.ndarray | None
    ) -> None:
        self._rows = rows
        self._decoder = decoder
        self._vocabulary = vocabulary = decoder.vocabulary
        self._histograms = pad_bins(histograms.astype(float), 0)
        self._pair_histograms = pair_histograms
        has_rows = self._histograms.any(axis=0)
        self._occupied_values = np.where(has_rows[vocabulary.fuzzy_columns], vocabulary.fuzzy_values, np.nan)
        (tables,) = self._build_term_tables(decoder.default_genome[None])
        # Only the entries of the fixed terms hold for every genome.
        self._is_occupied = (tables.cells * has_rows[vocabulary.term_columns, : rows.binning.width]).any(axis=1)

    def _build_term_tables(self, genomes: np.ndarray) -> list[TermTables]:
        table = self._vocabulary.build_membership_table
        pairs = zip(*self._decoder.decode_corners_and_cells(genomes), strict=True)
        full = np.uint8(FULL_MEMBERSHIP)
        return [TermTables(table(corners), table(cells) // full * full) for corners, cells in pairs]

    def _sum_terms(self, genomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the membership tables, and the sums by [genome, term, class] of the terms whose cells hold a row."""
        vocabulary = self._vocabulary
        corners, cells = self._decoder.decode_corners_and_cells(genomes)
        tables = vocabulary.build_membership_tables(corners)
        is_occupied = np.tile(self._is_occupied, (len(genomes), 1))
        bin_counts = vocabulary.padded_bin_counts
        _mark_occupied_cells(
            cells, vocabulary.tunable_terms, self._occupied_values, bin_counts[vocabulary.fuzzy_columns], is_occupied
        )
        return tables, _sum_occupied_terms(tables, is_occupied, vocabulary.term_columns, self._histograms, bin_counts)

    def select_single_terms(self, genomes: np.ndarray, params: IFRGParams) -> list[RuleBases]:
        """Run IFRG for rules of one condition, and return the rule bases of each batch of `genomes`."""
        term_columns = self._vocabulary.term_columns
        rules_per_class = min(params.rules_per_class, len(term_columns))
        bases = []
        for batch in _split_batches(genomes, max(TERMS_PER_BATCH // len(term_columns), 1)):
            tables, sums = self._sum_terms(batch)
            class_count = sums.shape[2]
            sums = sums.reshape(-1, class_count)
            labels, scores = (array.reshape(len(batch), -1) for array in score_rules(sums, params.criterion))
            best = select_best_rules(labels, scores, class_count, rules_per_class)
            owners, rule_labels, _ = np.nonzero(best >= 0)
            terms = best[best >= 0]
            weights = compute_certainty_factors(sums.take(owners * len(term_columns) + terms, axis=0))
            rules = RuleArrays(terms[:, None], rule_labels, weights)
            bases.append(RuleBases.from_rules(tables, term_columns, rules, np.bincount(owners, minlength=len(batch))))
        return bases

    def start_generators(self, genomes: np.ndarray, params: IFRGParams) -> list[IFRGGenerator]:
        generators = []
        for tables, term_sums in zip(self._build_term_tables(genomes), self._sum_terms(genomes)[1], strict=True):
            generator = IFRGGenerator(params, len(self._histograms))
            generator.add_extension_sums(term_sums.T[None], term_sums.any(axis=1)[None])
            while self._pair_histograms is not None and not generator.is_done and generator.parents.shape[1] == 1:
                sums, cells = (
                    extend_from_pair_histograms(
                        self._pair_histograms, table, self._vocabulary.term_columns, generator.parents
                    )
                    for table in tables
                )
                generator.add_extension_sums(sums, cells.sum(axis=1) > 0)
            generators.append(generator)
        return generators

    def run_queries(self, genomes: np.ndarray, queries: Sequence[ShardQuery]) -> list[Any]:
        term_columns = self._vocabulary.term_columns
        pairs = zip(self._build_term_tables(genomes), queries, strict=True)
        return [query.function(self._rows, tables, term_columns, query.rules) for tables, query in pairs]

    def count_hits(self, batches: Sequence[RuleBases], is_graded: bool) -> np.ndarray:
        """Return the fields of `HitCounts` by [field, genome]."""
        return np.hstack([count_winner_hits(self._rows, *bases, is_graded) for bases in batches])


def _split_batches(genomes: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [genomes[start : start + batch_size] for start in range(0, len(genomes), batch_size)]


class WordEvaluator:
    def __init__(self, data: BinnedDataset, decoder: GenomeDecoder, params: IFRGParams) -> None:
        self._decoder = decoder
        self._params = params
        self._weight_sum = data.class_weight_sums.sum()
        paired_bytes = 8 * len(data.class_weight_sums) * data.binning.values.size**2
        needs_pairs = params.max_conditions > 1 and data.row_count >= MIN_PAIR_HISTOGRAM_ROWS
        use_pairs = needs_pairs and paired_bytes <= MAX_PAIR_HISTOGRAM_BYTES
        paired = data.shards.total(compute_pair_histograms) if use_pairs else None
        if paired is not None and paired.max() < 2**31:
            paired = paired.astype(np.int32)  # Halves the traffic on the CPU cache that a node's actors share.
        self._shards = data.shards.derive(WordShard, decoder, data.shards.total(get_class_histograms), paired)

    def generate_rules(self, genomes: np.ndarray) -> list[RuleArrays]:
        shard_genomes = partition_across_shards(genomes, self._shards)
        generators = list(chain(*self._shards.map(WordShard.start_generators, shard_genomes, self._params)))
        coroutines = [_generate_queries(generator) for generator in generators]
        responses: dict[int, Any] = dict.fromkeys(range(len(generators)))
        while queries := {i: query for i in responses if (query := _get_next_query(coroutines[i], responses[i]))}:
            totals = self._shards.total(WordShard.run_queries, genomes[list(queries)], list(queries.values()))
            responses = dict(zip(queries, totals, strict=True))
        return [generator.get_rules() for generator in generators]

    def _generate_rule_bases(self, genomes: np.ndarray) -> RuleBases:
        vocabulary = self._decoder.vocabulary
        bases = self.generate_rules(genomes)
        rules = RuleArrays(*map(np.concatenate, zip(*bases, strict=True)))
        tables = vocabulary.build_membership_tables(self._decoder.decode_corners(genomes))
        return RuleBases.from_rules(tables, vocabulary.term_columns, rules, np.array([len(b.labels) for b in bases]))

    def score_genomes(self, genomes: np.ndarray, is_graded: bool) -> np.ndarray:
        """Return each genome's accuracy, or its graded accuracy (see `HitCounts`)."""
        if self._params.max_conditions == 1:
            shard_genomes = partition_across_shards(genomes, self._shards)
            batches = list(chain(*self._shards.map(WordShard.select_single_terms, shard_genomes, self._params)))
        else:
            batches = list(map(self._generate_rule_bases, _split_batches(genomes, MAX_INDIVIDUALS_PER_CALL)))
        correct, graded = self._shards.total(WordShard.count_hits, batches, is_graded) / self._weight_sum
        return graded / MARGIN_UNIT if is_graded else correct
