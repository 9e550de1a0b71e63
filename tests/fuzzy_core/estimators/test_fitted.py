import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from msgspec.structs import replace

from fuzzy_core import load
from fuzzy_core.errors import InputError
from tests.awkward import get_fitted_estimator, make_edge_case_table, make_minimal_estimator
from tests.spelled import make_number_column, make_probe_model

SCORING_SCRIPT = """
import sys
from pyarrow import ipc
from fuzzy_core.model.serialization import read_model
from fuzzy_core.dataset.targets import format_label

scores = read_model(sys.argv[1]).classify_batch(ipc.open_file(sys.argv[2]).read_all())
print(len(scores.labels), *map(format_label, (True, 2, 0.5)), *sorted({"pandas", "sklearn"} & set(sys.modules)))
"""


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("learner", ["hedge", "neighborhood"])
def test_predict_identical_across_input_types(learner):
    array = np.random.default_rng(0).integers(0, 50, (2500, 4))
    frame = pd.DataFrame(array, columns=list("abcd"))
    model = make_minimal_estimator(learner).fit(frame[:300], (array[:300, 1] + array[:300, 3]) // 34)
    expected = model.model_.classify_batch(pa.table(frame)).probabilities
    arrays = (array, array.astype(float), array.astype(np.float32), np.asfortranarray(array, float), array.tolist())
    for X in (*arrays, frame, frame.astype({"b": float}), frame.astype("Int64"), pa.table(frame)):
        assert np.array_equal(model.predict_proba(X), expected)
        assert np.array_equal(model.predict_proba(X[7:8]), expected[7:8])
        assert np.array_equal(model.predict(X), expected.argmax(axis=1))
    assert model.predict_proba(frame[:0]).shape == (0, 3)


@pytest.mark.integration
def test_classify_batch_imports_no_pandas_or_sklearn(tmp_path):
    get_fitted_estimator("hedge").decide_by(threshold=0.4).save(tmp_path / "model.json")
    make_edge_case_table(50)[0].to_feather(tmp_path / "rows.arrow")
    command = [sys.executable, "-c", SCORING_SCRIPT, tmp_path / "model.json", tmp_path / "rows.arrow"]
    assert subprocess.check_output(command, text=True).split() == ["50", "true", "2", "0.5"]


def test_predict_matches_columns_by_name(tmp_path):
    X, y = make_edge_case_table(300)
    make_minimal_estimator("hedge").fit(X.assign(same=1), y).save(tmp_path / "model.json")
    model = load(tmp_path / "model.json")
    expected = model.predict_proba(X.assign(same=1))
    for other in (X, X.iloc[:, ::-1].assign(extra="?"), X.rename(columns=str.upper), pa.table(X)):
        assert np.array_equal(model.predict_proba(other), expected)
    assert model.assess(X.iloc[:, ::-1], y).to_dict() == model.assess(X.assign(same=1), y).to_dict()
    assert model.predict(X[:0]).shape == (0,)
    with pytest.raises(InputError, match="lacks 'debt'"):
        model.predict(X.drop(columns="debt"))


@pytest.mark.parametrize("row_count", [1, 5000])
def test_predict_array_missing_markers_and_range_warning(caplog, row_count):
    column = replace(make_number_column(0, 90, missing=("-7", "99.9")), codes=(-9.0,))
    model = make_minimal_estimator("hedge").adopt(replace(make_probe_model(column), named_columns=False))
    expected = model.predict_proba(np.full((row_count, 1), np.nan))
    for marker in (-7, 99.9, np.float32(99.9)):
        array = np.full((row_count, 1), marker)
        assert np.array_equal(model.predict_proba(array), expected)
        assert (array == marker).all()
    model.predict(np.full((row_count, 1), -9))
    assert not caplog.text
    for array in (np.full((row_count, 1), 4500.0), np.full((row_count, 1), "4500")):
        caplog.clear()
        model.predict(array)
        assert "'x' is outside the training range in 100% of the rows" in caplog.text
