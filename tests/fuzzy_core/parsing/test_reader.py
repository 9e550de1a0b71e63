"""Test parsing in Python and in each database against explicit expected values."""

import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core.dataset.columns import Column, encode_column
from fuzzy_core.errors import InputError
from tests.spelled import (
    FEBRUARY_FIRST,
    INVALID_CASES,
    TEXT_CASES,
    TIME_COLUMN,
    TYPED_CASES,
    encode_expected_value,
    make_all_relations_model,
    make_date_column,
    make_number_column,
    make_probe_model,
)

CASES = TYPED_CASES | {
    name: (column, pa.array(list(cells)), cells.values()) for name, (column, cells) in TEXT_CASES.items()
}


@pytest.mark.parametrize("name", CASES)
def test_encode_column_single_cell(name):
    column, cells, values = CASES[name]
    actual = [encode_column(cells[row : row + 1], column)[0] for row in range(len(cells))]
    np.testing.assert_array_equal(actual, [encode_expected_value(column, value) for value in values])


def test_sql_parser_matches_expected_values(in_database):
    for name, (column, cells, values) in CASES.items():
        model = make_probe_model(column)
        expected = model.classify_values(np.array([[encode_expected_value(column, value) for value in values]], float))
        scored = in_database(model, pa.table({"x": cells}))
        np.testing.assert_allclose(scored["p_good"], expected.probabilities[:, 1], rtol=0, atol=1e-14, err_msg=name)


@pytest.mark.parametrize(("column", "cell"), INVALID_CASES)
def test_encode_column_rejects_invalid_text(column, cell):
    with pytest.raises(InputError, match=r"'x' held \w+ in training"):
        encode_column(pa.array([cell]), column)


def test_sql_parser_rejects_invalid_text(in_database):
    for column, cell in INVALID_CASES:
        with pytest.raises(Exception, match=r"(?i)lots|\$5|soon|Cannot read|out of range"):
            in_database(make_probe_model(column), pa.table({"x": [cell]}))


@pytest.mark.parametrize(("curve", "baseline"), [("linear", (0.4, -0.1)), ("s", ())])
def test_sql_query_all_relations(in_database, curve, baseline):
    model, rows = make_all_relations_model(curve, baseline)
    expected, scored = model.classify_batch(rows), in_database(model, rows)
    np.testing.assert_allclose(scored[["p_bad", "p_good"]], expected.probabilities, rtol=0, atol=1e-14)
    assert scored["covered"].tolist() == expected.covered.tolist()
    assert expected.covered.all() == bool(baseline)
    assert expected.anomalies["score", "out_of_range"] == 5  # Only -8, which is no code.


def test_encode_column_infers_format_from_other_cells():
    assert encode_column(pa.array(["1,234", "2,5"]), make_number_column(0, 9000, grouped=True)).tolist() == [1.234, 2.5]
    assert (
        encode_column(pa.array(["02/01/2024", "01/31/2024"]), make_date_column(date_order="dmy"))[0] == FEBRUARY_FIRST
    )


def test_format_value_extreme_values():
    formatted = [make_date_column().format_value(value) for value in (2_932_896, 1.7e308, -1.7e308, 0.5)]
    assert formatted == ["9999-12-31", "9999-12-31 23:59:59", "0001-01-01", "1970-01-01 12:00:00"]
    assert Column("x", "number").format_value(1.7e308) == "1.7e+308"
    assert (
        make_date_column(months=True).format_value(FEBRUARY_FIRST),
        TIME_COLUMN.format_value(17.8),
        TIME_COLUMN.format_value(1.7e308),
    ) == ("2024-02", "17:48", "24:00")


def test_attach_unit_position():
    percent, dollars, euros = (make_number_column(0, 1, unit=unit, unit_first=unit == "$") for unit in "%$€")
    assert percent.attach_unit(f"{percent.to_display_unit(0.07):g}") == "7%"
    assert (dollars.attach_unit("-5"), euros.attach_unit("5")) == ("-$5", "5 €")
