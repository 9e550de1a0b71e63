import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core.dataset.dataset import prepare_dataset
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.fuzzy_sets.vocabulary import FULL_MEMBERSHIP
from fuzzy_core.learners.common.extension_sums import FULL_FIRING, compute_column_extension_sums
from fuzzy_core.learners.sgerd import breeding
from fuzzy_core.learners.sgerd.breeding import BreedingEvaluator, BreedingParams
from fuzzy_core.learners.sgerd.estimator import create_fixed_triangles
from fuzzy_core.shards import LocalShards
from tests.reference import sgerd as reference


class BreedingCase:
    """Weighted rows with a category and blanks, and every term's degree on each of them."""

    def __init__(self, rows, shards=1):
        rng = np.random.default_rng(0)
        a, b, c, d = rng.random((4, rows))
        soil = rng.choice(["clay", "loam", "sand"], rows)
        labels = (a + b + 0.3 * rng.standard_normal(rows) > 1) * (1 + ((c > 0.5) ^ (soil == "clay")))
        columns = {"a": a, "b": b, "soil": soil, "c": c, "d": pa.array(d, mask=d < 0.1)}
        table = pa.table({**columns, "weight": rng.integers(1, 4, rows), "class": labels})
        sources = [ArrowSource(table.take(part)) for part in np.array_split(np.arange(rows), shards)]
        self.binned = prepare_dataset(LocalShards(sources), ColumnRoles("class", "weight"), None, 0).bin_features()
        self.vocabulary, self.corners = create_fixed_triangles(self.binned.binning, "minmax")
        self.table, self.column = self.vocabulary.build_membership_table(self.corners), self.vocabulary.term_columns
        self.rows = self.binned.shards.map(lambda rows: rows)[0]
        self.degrees = np.take_along_axis(self.table, self.rows.bins[self.column], axis=1) / FULL_MEMBERSHIP

    def breed_rules(self, bases, criterion="subspace", costs=(1, 1, 1), corners=None):
        corners = np.stack([self.corners] * len(bases)) if corners is None else corners
        params = BreedingParams(criterion, 6, 3, np.array(costs, float), seed=5)
        return BreedingEvaluator(self.binned, self.vocabulary, corners, np.array(bases), params).breeder.breed_rules()


def list_rules(rules):
    return [(tuple(terms[terms >= 0].tolist()), label) for terms, label in zip(rules.terms, rules.labels, strict=True)]


def test_column_extension_sums_match_reference():
    case = BreedingCase(rows=12_000)
    rows, parents, added = case.rows, np.array([[-1, -1], [3, -1], [7, 20], [29, -1]]), np.array([4, 2, 3, 0])
    expected = []
    for parent, new in zip(parents, added, strict=True):
        terms = parent[parent >= 0]
        for term in np.flatnonzero(case.column == new):
            firing = case.degrees[[*terms, term]].prod(axis=0)
            amounts = firing * FULL_FIRING, firing > 0.4 ** (len(terms) + 1)
            expected.append(np.column_stack([np.bincount(rows.labels, amount * rows.weights) for amount in amounts]))
    assert np.array_equal(compute_column_extension_sums(rows, case.table, case.column, parents, added, 0.4), expected)


@pytest.mark.parametrize(
    ("criterion", "base", "costs"),
    [
        ("product", 0.5, (1, 1, 1)),
        ("difference", 0.5, (1, 1, 1)),
        ("subspace", 0.5, (1, 1, 1)),
        ("subspace", 0.37, (1, 1, 1)),
        ("subspace", 0.5, (1, 2, 4)),
    ],
)
def test_breeding_matches_reference(criterion, base, costs):
    case = BreedingCase(rows=300)
    labels = case.rows.labels

    def evaluate_rule(terms):
        firing, weights = case.degrees[list(terms)].prod(axis=0), case.rows.weights * np.take(costs, labels)
        return (
            reference.compute_fitness(firing, labels, weights, criterion, base ** len(terms)) if firing.any() else None
        )

    expected = [
        rule[:2]
        for rule in reference.breed_rules(
            case.column, evaluate_rule, classes=3, rules_per_class=6, max_conditions=3, seed=5
        )
    ]
    assert criterion == "product" or max(len(terms) for terms, _ in expected) > 1  # 3.1 favours the broadest rules.
    assert list_rules(case.breed_rules([base], criterion, costs)[0]) == expected


def test_breeding_independent_of_batching_and_sharding(monkeypatch):
    case, bases = BreedingCase(rows=300), [0.3, 0.5, 0.7]
    corners = np.stack([case.corners * stretch for stretch in (0.8, 1, 1.2)])
    expected = [
        list_rules(case.breed_rules([base], corners=item[None])[0]) for base, item in zip(bases, corners, strict=True)
    ]
    monkeypatch.setattr(breeding, "MAX_SUMS_PER_CALL", 200)
    assert [
        list_rules(rules) for rules in BreedingCase(rows=300, shards=3).breed_rules(bases, corners=corners)
    ] == expected
    assert expected[0] != expected[1] != expected[2]
