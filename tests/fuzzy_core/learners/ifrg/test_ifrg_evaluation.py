from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core.fuzzy_sets.partitions import GeneRanges, GenomeDecoder
from fuzzy_core.learners.common import ifrg_generator, winner_rule
from fuzzy_core.learners.common.extension_sums import (
    FULL_FIRING,
    RuleArrays,
    compute_extension_sums,
    compute_pair_histograms,
    extend_from_pair_histograms,
)
from fuzzy_core.learners.common.ifrg_generator import IFRGParams
from fuzzy_core.learners.common.winner_rule import MARGIN_SMOOTHING, MARGIN_UNIT, SubsetEvaluator, count_winner_hits
from fuzzy_core.learners.ifrg import evaluation
from fuzzy_core.learners.ifrg.evaluation import WordEvaluator, compute_triple_sums
from tests.reference import formulas
from tests.samples import get_single_shard, lookup_memberships, make_dataset, make_mixed_table


class Individual:
    """One random individual on a weighted table."""

    def __init__(self, rows, seed):
        rng = np.random.default_rng(seed)
        table = make_mixed_table(rows, seed).append_column("w", [rng.integers(1, 4, rows)])
        self.data = make_dataset(table, weight="w").bin_features()
        self.rows = get_single_shard(self.data.shards)
        self.decoder = GenomeDecoder(self.data.binning, GeneRanges(rank_share=(0.2, 0.8)), 3, "k0", "s", True)
        self.genome = rng.random((1, len(self.decoder.default_genome)))
        vocabulary = self.decoder.vocabulary
        (corners,), (cells,) = self.decoder.decode_corners_and_cells(self.genome)
        self.column, self.table = vocabulary.term_columns, vocabulary.build_membership_table(corners)
        self.degrees = lookup_memberships(self.table, self.column, self.rows)
        self.in_cell = lookup_memberships(vocabulary.build_membership_table(cells), self.column, self.rows) == 1


@pytest.mark.parametrize("parents", [np.empty((1, 0), int), np.array([[0], [4], [25]]), np.array([[4, 21], [8, 43]])])
def test_extension_sums_match_reference(parents):
    case = Individual(5000, 0)
    sums = compute_extension_sums(case.rows, case.table, case.column, parents)
    for parent, item in zip(parents, sums, strict=True):
        for term in range(len(case.table)):
            fired = (
                formulas.compute_firing(case.degrees, [*parent, term]) * (case.column[term] > case.column[parent]).all()
            )
            assert (
                item[:, term] == FULL_FIRING * formulas.sum_by_class(fired, case.rows.labels, case.rows.weights, 3)
            ).all()
    if parents.shape[1] == 1:
        paired = compute_pair_histograms(case.rows)
        assert (extend_from_pair_histograms(paired, case.table, case.column, parents) == sums).all()


@pytest.mark.parametrize("criterion", ["product", "support", "confidence"])
@pytest.mark.parametrize(
    ("per_class", "max_conditions", "paired"), [(3, 1, False), (5, 2, True), (40, 3, False), (40, 3, True)]
)
def test_pruned_ifrg_matches_exhaustive(criterion, per_class, max_conditions, paired, monkeypatch):
    monkeypatch.setattr(evaluation, "MIN_PAIR_HISTOGRAM_ROWS", 0 if paired else 10**9)
    # Use many batches, so that the thresholds rise between them.
    monkeypatch.setattr(ifrg_generator, "MAX_SUMS_PER_CALL", 2_000)
    monkeypatch.setattr(evaluation, "TRIPLE_BATCH_SIZE_RANGE", (8, 64))
    case = Individual(150, per_class)
    (rules,) = WordEvaluator(case.data, case.decoder, IFRGParams(per_class, max_conditions, criterion)).generate_rules(
        case.genome
    )
    expected = formulas.run_exhaustive_ifrg(
        case.degrees,
        case.in_cell,
        case.column,
        case.rows.labels,
        case.rows.weights,
        per_class,
        max_conditions,
        criterion,
    )
    actual = [(tuple(terms[terms >= 0].tolist()), label) for terms, label in zip(*rules[:2], strict=True)]
    assert actual == [(terms, label) for terms, label, _ in expected]
    assert rules.weights == pytest.approx([weight for *_, weight in expected])


@pytest.mark.parametrize("max_weight", [1, 3], ids=["even", "weighted"])
def test_triple_sums_match_reference(max_weight):
    case = Individual(5000, 0)
    rows = replace(case.rows, weights=2**20 * np.random.default_rng(0).integers(1, max_weight + 1, len(case.rows)))
    table = np.vstack([case.table, np.full_like(case.table[0], 128)])  # The last term fills 32 bits in a block.
    column = np.append(case.column, 0)
    terms = np.vstack([np.random.default_rng(1).integers(len(table), size=(200, 3)), [[len(case.table)] * 3]])
    degrees = lookup_memberships(table, column, rows)
    fired = [formulas.compute_firing(degrees, item) for item in terms]
    expected = FULL_FIRING * np.array([formulas.sum_by_class(item, rows.labels, rows.weights, 3) for item in fired])
    assert (compute_triple_sums(rows, table, column, terms) == expected).all()
    assert (compute_triple_sums(rows, table, column, terms, until_fired=True).any(axis=1) == expected.any(axis=1)).all()


@pytest.mark.parametrize(("criterion", "per_class"), [("product", 30), ("product", 400), ("support", 200)])
def test_triple_pruning_preserves_rules(criterion, per_class, monkeypatch):
    rng = np.random.default_rng(per_class)
    values = rng.normal(size=(6, 900))
    labels = (values[:3] > -0.3).all(axis=0) + 2 * (values[3:] < 0.3).all(axis=0)  # The last class is rare.
    table = pa.table({f"x{index}": column for index, column in enumerate(values)} | {"class": labels})

    def generate_rules(per_parent, *cuts):
        monkeypatch.setattr(evaluation, "MAX_TRIPLES_PER_PARENT", per_parent)
        data = make_dataset(table, *cuts).bin_features()
        decoder = GenomeDecoder(data.binning, GeneRanges(length=(2, 2), rank_share=(0.2, 0.8)), 2, "k0", "s", True)
        genomes = np.random.default_rng(0).random((3, len(decoder.default_genome)))
        actual = WordEvaluator(data, decoder, IFRGParams(per_class, 3, criterion)).generate_rules(genomes)
        return [[part.tolist() for part in item] for item in actual]

    unbounded = generate_rules(0)
    assert any(terms[2] >= 0 for terms in unbounded[0][0])
    assert generate_rules(1_000) == generate_rules(1_000, 100, 500) == generate_rules(2) == unbounded


@pytest.mark.parametrize("max_conditions", [1, 2, 4])
def test_winner_hits_match_reference(max_conditions):
    case, rng = Individual(3000, 1), np.random.default_rng(max_conditions)
    terms = rng.integers(len(case.table), size=(60, max_conditions))
    terms[::3, 1:] = -1
    pool = RuleArrays(terms, rng.integers(3, size=60), 2.0 ** -rng.integers(4, size=60))  # Exact, so ties are real.
    subsets = np.array([np.arange(30), np.r_[[-1] * 10, 40:60]])
    for subset, correct in zip(
        subsets, count_winner_hits(case.rows, case.table, case.column, pool, subsets)[0], strict=True
    ):
        is_correct = formulas.is_winner_correct(case.degrees, pool.take(subset[subset >= 0]), case.rows.labels)
        assert correct == case.rows.weights[is_correct].sum() > 0


@pytest.mark.parametrize("max_cached_keys", [0, 10**6])
def test_graded_hits_match_reference(max_cached_keys, monkeypatch):
    monkeypatch.setattr(winner_rule, "MAX_CACHED_KEYS", max_cached_keys)
    monkeypatch.setattr(winner_rule, "BLOCK_ROW_RANGE", (64, 64))
    case, rng = Individual(700, 1), np.random.default_rng(0)
    rules = RuleArrays(rng.integers(len(case.table), size=(41, 2)), rng.integers(3, size=41), rng.random(41))
    firing = np.array(
        [weight * formulas.compute_firing(case.degrees, terms) for terms, _, weight in zip(*rules, strict=True)]
    )
    is_own = rules.labels[:, None] == case.rows.labels
    own, other = (firing * is_own).max(axis=0), (firing * ~is_own).max(axis=0)
    expected = np.average((1 + (own - other) / (own + other + MARGIN_SMOOTHING)) / 2, weights=case.rows.weights)
    shard = winner_rule.RulePoolShard(case.rows, case.table, case.column, rules)
    (graded,) = shard.count_hits(np.arange(41)[None], is_graded=True).graded
    assert graded / case.rows.weights.sum() / MARGIN_UNIT == pytest.approx(expected, abs=1 / MARGIN_UNIT)


@pytest.mark.parametrize("max_conditions", [1, 2])
def test_score_genomes_matches_exhaustive(max_conditions, monkeypatch):
    monkeypatch.setattr(evaluation, "TERMS_PER_BATCH", 200)
    table = make_mixed_table(120, 0)
    data = make_dataset(table).bin_features()
    rows = get_single_shard(data.shards)
    decoder = GenomeDecoder(data.binning, GeneRanges(), 3, "k0", "s", False)
    genomes = np.random.default_rng(0).random((7, len(decoder.default_genome)))
    columns, expected = decoder.vocabulary.term_columns, []
    for word_and_cell_corners in zip(*decoder.decode_corners_and_cells(genomes), strict=True):
        degrees, cells = (
            lookup_memberships(decoder.vocabulary.build_membership_table(corners), columns, rows)
            for corners in word_and_cell_corners
        )
        rules = formulas.run_exhaustive_ifrg(
            degrees, cells == 1, columns, rows.labels, rows.weights, 4, max_conditions, "product"
        )
        expected.append(formulas.is_winner_correct(degrees, zip(*rules, strict=True), rows.labels).mean())
    assert len(set(expected)) > 2
    for sharded in (data, make_dataset(table, 30, 31).bin_features()):
        evaluator = WordEvaluator(sharded, decoder, IFRGParams(4, max_conditions))
        assert evaluator.score_genomes(genomes, is_graded=False) == pytest.approx(expected)


def test_decode_subsets_drops_duplicates():
    case = Individual(150, 0)
    pool = RuleArrays(np.array([[0, -1], [1, 20], [2, 21], [3, -1]]), np.arange(4) % 3, np.ones(4))
    evaluator = SubsetEvaluator(case.data, case.table, case.column, pool, empty_share=0.2)
    genomes = np.array([[0.9, 0.8, 0.25, 0.3], [0.3, 0.5, 0.0, 0.7], [1, 1, 0.85, 1]])
    assert evaluator.decode_subsets(genomes).tolist() == [[-1, -1, 1, 3], [0, 1, 2, 3], [-1] * 4]
    accuracy, rule_counts, condition_counts = evaluator.evaluate_genomes(genomes)
    assert (accuracy[2], rule_counts.tolist(), condition_counts.tolist()) == (0, [2, 4, 0], [3, 6, 0])
