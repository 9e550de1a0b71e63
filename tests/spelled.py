"""Raw cells with their expected values, and probe models, shared by the tests of every cell parser."""

from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from unicodedata import normalize

import pyarrow as pa
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.decision import ConformalIntervals
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import InferenceConfig, RegressionTarget, Rule, RuleBase
from fuzzy_core.parsing.notation import Notation


def to_epoch_days(*fields):
    return (datetime(*fields) - datetime(1970, 1, 1)) / timedelta(days=1)


def make_number_column(low, high, is_integer=False, **notation):
    return Column("x", "number", low, high, whole=is_integer, notation=Notation(**notation))


def make_date_column(**notation):
    return Column("x", "date", to_epoch_days(1990, 1, 1), to_epoch_days(2030, 1, 1), notation=Notation(**notation))


def make_category_column(*categories, **notation):
    return Column("x", "category", categories=categories, notation=Notation(**notation))


TIME_COLUMN = Column("x", "time", 0, 24, notation=Notation())
FEBRUARY_FIRST = to_epoch_days(2024, 2, 1)
FEBRUARY_FIRST_EVENING = to_epoch_days(2024, 2, 1, 17, 30)

# Case name -> (column, {cell: expected value}). None means missing, and ... means an unseen category.
TEXT_CASES = {
    "points": (
        make_number_column(-5000, 5000, grouped=True),
        {"1,234": 1234, "1.234": 1.234, "1,234.5": 1234.5, " 12 ": 12, "(5)": -5, "5-": -5, "\u22125": -5, "$7": 7}
        | {"1e3": 1000, ".5": 0.5, "1'000": 1000, "12.3%": 0.123, "": None, "NA": None, "-": None, "None": None},
    ),
    "euros": (
        make_number_column(0, 9000, decimal=",", grouped=True, unit="€"),
        {"1822,55": 1822.55, "4.368,23 €": 4368.23, "1.234": 1234, "1,234": 1.234, "1\u202f234,5": 1234.5}
        | {"0.125": 0.125, "-3,5\xa0€": -3.5},
    ),
    "small, with commas": (make_number_column(0, 3, decimal=","), {"1,234": 1.234, "1.234": 1.234, "2.5": 2.5}),
    "small, with points": (make_number_column(0, 3), {"1,234": 1.234, "1.234": 1.234, "2,5": 2.5}),
    "whole": (make_number_column(0, 9000, is_integer=True), {"1,234": 1234, "12": 12, "12.000": 12}),
    "percent": (make_number_column(0, 1, unit="%"), {"63%": 0.63, "63 %": 0.63, "0.63": 0.63, "6,5%": 0.065}),
    "markers": (
        make_number_column(0, 90, missing=("-7", "99.9", "refused")),
        {"-7": None, "-7.0": None, "99,9": None, "refused": None, "NA": None, "7": 7},
    ),
    "day first": (
        make_date_column(date_order="dmy", missing=("31/12/9999",)),
        {
            "01/02/2024": FEBRUARY_FIRST,
            "1/2/24 5:30 PM": FEBRUARY_FIRST_EVENING,
            "1.2.2024": FEBRUARY_FIRST,
            "2024-02-01": FEBRUARY_FIRST,
        }
        | {
            "1 Feb 2024": FEBRUARY_FIRST,
            "February 1, 2024 17:30:00": FEBRUARY_FIRST_EVENING,
            "2024-02-01T19:00:00+01:30": FEBRUARY_FIRST_EVENING,
        }
        | {
            "2024/2/1 12:30:00.000-0500": FEBRUARY_FIRST_EVENING,
            "01/31/2024": FEBRUARY_FIRST - 1,
            "9999-12-31": None,
            "?": None,
        },
    ),
    "month first": (
        make_date_column(date_order="mdy"),
        {"02/01/2024": FEBRUARY_FIRST, "01.02.2024": FEBRUARY_FIRST, "2/1/95": to_epoch_days(1995, 2, 1)},
    ),
    "local times": (
        make_date_column(zone="Europe/Berlin"),
        {
            "2024-02-01 17:30": FEBRUARY_FIRST_EVENING,
            "2024-02-01T16:30:00Z": FEBRUARY_FIRST_EVENING,
            "2024-02-02 01:30:00+09:00": FEBRUARY_FIRST_EVENING,
        }
        | {
            "2024-03-31 00:59:00Z": to_epoch_days(2024, 3, 31, 1, 59),
            "2024-03-31 01:00:00Z": to_epoch_days(2024, 3, 31, 3),
        },
    ),
    "fixed offset": (
        make_date_column(zone="-03:30"),
        {"2024-02-01 21:00 UTC": FEBRUARY_FIRST_EVENING, "2024-02-01": FEBRUARY_FIRST},
    ),
    "intervals": (
        make_category_column("(0, 5]", "(5, 7.5]"),
        {"(0.0, 5.0]": "(0, 5]", "(5.0, 7.5]": "(5, 7.5]", "(0, 50]": ...},
    ),
    "digit groups": (
        make_number_column(0, 2e7, grouped=True),
        {"1,23,45,678": 12345678, "1 234 567.5": 1234567.5, "$ 1,234,567": 1234567, "+2.5e+3": 2500, "7.": 7},
    ),
    "months": (
        make_date_column(months=True),
        dict.fromkeys(["Feb-2024", "2024-02", "2/2024", "February 2024", "Feb-24"], FEBRUARY_FIRST),
    ),
    "times": (TIME_COLUMN, {"17:48:00": 17.8, "5:48 pm": 17.8, "12:00 AM": 0, "09:00:36": 9.01, "NA": None}),
    "codes": (
        make_category_column("02134", "1.5", "7", missing=("-1", "?")),
        {"7": "7", "7.0": "7", "7,00": "7", "007": "7", "2134": "02134", "1.50": "1.5", "70": ..., "7,000": ...}
        | {"-1": None, "-1.0": None, "?": None, "NA": ..., " ": None},
    ),
    "codes that differ in zeros": (
        make_category_column("01", "1", "7.0"),
        {"01": "01", "1": "1", "7": "7.0", "0": ...},
    ),
    "regions": (
        make_category_column("AA", "Aa", "NA", "Straße", "Đà Nẵng", "Οδός", "o'k"),
        {"NA": "NA", "N/A": None, "Aa": "Aa", "ĐÀ NẴNG": "Đà Nẵng", normalize("NFD", "ĐÀ NẴNG"): "Đà Nẵng"}
        | {"\tđà\xa0nẵng ": "Đà Nẵng", "STRASSE": "Straße", "ΟΔΌΣ": "Οδός", "O'K": "o'k", "Da Nang": ...},
    ),
    "truth": (
        make_category_column("false", "true"),
        {"TRUE": "true", "1": "true", "f": "false", "0.0": "false", "2": ...},
    ),
    "filled or not": (make_category_column(), {"anything": ..., "": None, "NA": None}),
}
TYPED_CASES = {
    "decimals as codes": (
        make_category_column("7", "8"),
        pa.array([Decimal("7.0"), Decimal("8.5"), None]),
        ["7", ..., None],
    ),
    "floats as codes": (
        make_category_column("02134", "12345678901"),
        pa.array([2134.0, 12345678901.0]),
        ["02134", "12345678901"],
    ),
    "truth values": (make_category_column("0", "1"), pa.array([True, False]), ["1", "0"]),
    "integers as truth": (make_category_column("false", "true"), pa.array([1, 0]), ["true", "false"]),
    "typed beside commas": (TEXT_CASES["euros"][0], pa.array([Decimal("1.234"), None]), [1.234, None]),
    "decimal markers": (
        make_number_column(0, 9, missing=("0.35",)),
        pa.array([Decimal("0.35"), Decimal("0.7")]),
        [None, 0.7],
    ),
    "narrow markers": (
        TEXT_CASES["markers"][0],
        pa.array([99.9, -7, 5, float("nan")], pa.float32()),
        [None, None, 5, None],
    ),
    "days": (TEXT_CASES["day first"][0], pa.array([date(2024, 2, 1), date(9999, 12, 31)]), [FEBRUARY_FIRST, None]),
    "moments": (make_date_column(), pa.array([datetime(2024, 2, 1, 17, 30)]), [FEBRUARY_FIRST_EVENING]),
    "zoned": (
        make_date_column(),
        pa.array([datetime(2024, 2, 1, 19, 30, tzinfo=timezone(timedelta(hours=2))).astimezone(UTC)]),
        [FEBRUARY_FIRST_EVENING],
    ),
    "zoned, for a local model": (
        make_date_column(zone="America/New_York"),
        pa.array([datetime(2024, 2, 1, 22, 30, tzinfo=UTC), datetime(2024, 7, 1, 4, tzinfo=UTC), None]),
        [FEBRUARY_FIRST_EVENING, to_epoch_days(2024, 7, 1), None],
    ),
    "naive, for a local model": (
        make_date_column(zone="Asia/Tokyo"),
        pa.array([datetime(2024, 2, 1, 17, 30)]),
        [FEBRUARY_FIRST_EVENING],
    ),
    "booleans as numbers": (make_number_column(0, 1), pa.array([True, False, None]), [1, 0, None]),
    "clock": (TIME_COLUMN, pa.array([time(17, 48), None]), [17.8, None]),
}
INVALID_CASES = [
    (TEXT_CASES["points"][0], "lots"),
    (TEXT_CASES["euros"][0], "$5"),
    (make_date_column(), "03/04/2021"),
    (make_date_column(), "31/02/2021"),
    (make_date_column(), "soon"),
    (TIME_COLUMN, "25:00"),
    (TIME_COLUMN, "10:75"),
    *((TEXT_CASES["points"][0], cell) for cell in ("1_000", "0x10", "1,2,3", "1 2", "-5-", "1,2345.6", "1,23,45")),
    *((make_date_column(), cell) for cell in ("2023-02-30", "2023-02-28 24:00:00", "2023-02-28 10:00 CET")),
]


def encode_expected_value(column, value):
    if value is None:
        return float("nan")
    if column.kind == "category":
        return len(column.categories) if value is ... else column.categories.index(value)
    return value


def make_rule_model(columns, words, rules, curve="linear", **fields):
    rule_base = RuleBase(tuple(rules), words, curve, InferenceConfig(from_prior=True), (0.7, 0.3), **fields)
    return Model("hedge", {}, "y", ("bad", "good"), tuple(columns), rule_base)


def make_probe_model(column):
    """Build a model whose probability differs for each value of `column`."""
    if column.is_numeric:
        words = [Word("high", rises=(column.low - 1.0, column.high + 1.0))]
    else:
        words = [Word(name, categories=(name,)) for name in column.categories]
    rules = [Rule((Condition("x", "is", word.name),), 1, 1 + index / 4) for index, word in enumerate(words)]
    return make_rule_model([column], {"x": tuple(words)}, [*rules, Rule((Condition("x", "is missing"),), 0, 1.0)])


def make_all_relations_model(curve, baseline):
    """Build a model with negations, special codes and ordered levels. Return it with rows that cover each."""
    levels = ("low", "mid", "top")
    columns = [
        Column("score", "number", 0, 100, codes=(-9.0, -7.0), notation=Notation()),
        Column("grade", "category", categories=levels, levels=levels, notation=Notation()),
    ]
    words = {
        "score": (Word("high", rises=(40, 70)), Word("medium", (10, 30), (50, 80)), Word("-9", codes=(-9.0,))),
        "grade": (Word("mid", categories=("mid",)), Word("ends", categories=("low", "top"))),
    }
    relations = ("is", "is not", "is at least", "is at most")
    conditions = [Condition("score", relation, word) for relation in relations for word in ("high", "medium")]
    conditions += [Condition("score", relation, "-9") for relation in relations[:2]]
    conditions += [Condition("grade", relation, "mid") for relation in relations]
    conditions += [Condition("grade", "is not", "ends"), Condition("score", "is present")]
    rules = [Rule((condition,), index % 2, 0.2 + index / 17) for index, condition in enumerate(conditions)]
    rules.append(Rule((conditions[2], conditions[12]), 1, 0.9))
    cells = [(score, grade) for score in (-9, -7, -8, 0, 12, 45, 65, 90, None) for grade in (*levels, "other", None)]
    rows = pa.table(dict(zip(("score", "grade"), map(list, zip(*cells, strict=True)), strict=True)))
    return make_rule_model(columns, words, rules, curve, baseline=baseline), rows


def make_all_relations_regressor(loss, calibrated=True):
    """Convert `make_all_relations_model` to a regressor. With the Poisson loss, the exposure column is "years"."""
    model, rows = make_all_relations_model("linear", ())
    target = RegressionTarget(loss, exposure="years" if loss == "poisson" else None)
    rules = tuple(replace(rule, label=0, weight=rule.weight * (1 - 2 * rule.label)) for rule in model.predictor.rules)
    inference = InferenceConfig(link="log" if target.is_logarithmic else "identity")
    rule_base = replace(model.predictor, rules=rules, inference=inference, prior=(1.5,), baseline=(0.5,), target=target)
    power, floor = {"poisson": (0.5, 0.0), "gamma": (1.0, 0.0)}.get(loss, (0.0, None))
    intervals = ConformalIntervals(0.9, 100, -0.9, 1.3, power, floor) if calibrated else None
    return replace(model, classes=(), predictor=rule_base, intervals=intervals), rows
