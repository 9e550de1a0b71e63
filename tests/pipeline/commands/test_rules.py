import io
from pathlib import Path

import pandas as pd
import pytest

from fuzzy_core.export.document import export_text
from fuzzy_core.export.scorecard import build_scorecard_frame
from fuzzy_core.model.serialization import write_model
from tests.fuzzy_core.export.test_scorecard import REGIONS, make_scorecard


def test_rules_csv_escapes_formulas(hedgerules):
    model = make_scorecard(age="=1+1", categories=("@SUM(A1)", *REGIONS))
    write_model(model, "model.json")
    result = hedgerules("rules", "model=model.json", "format=csv")
    frame, expected = pd.read_csv(io.StringIO(result.out)), build_scorecard_frame(model)
    assert frame["column"][0] == "'=1+1" and frame["word"][4].startswith("'@SUM(A1), a")
    pd.testing.assert_frame_equal(frame.select_dtypes("number"), expected.select_dtypes("number"))
    assert "only the main effects" in result.err
    hedgerules("rules", "model=model.json", "format=csv", "output=card.csv")
    assert Path("card.csv").read_text(encoding="utf-8") == result.out


def test_rules_points_in_text_and_sql(hedgerules):
    write_model(make_scorecard(), "model.json")
    assert hedgerules("rules", "model=model.json", "points=true").out == export_text(make_scorecard(), points=True)
    assert '"points"' in hedgerules("rules", "model=model.json", "points=true", "format=sql", "table=loans").out


@pytest.mark.parametrize(
    ("arguments", "message"), [(["format=onnx"], "needs output="), (["format=yaml", "points=true"], "has no points")]
)
def test_rules_rejects_conflicting_settings(hedgerules, arguments, message):
    assert message in hedgerules("rules", "model=model.json", *arguments, status=2).err
