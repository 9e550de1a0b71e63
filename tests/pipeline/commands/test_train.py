import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fuzzy_core
from fuzzy_core import load
from pipeline.training import validation

SCORES = {"accuracy", "balanced_accuracy", "log_loss", "coverage"}


def read_metrics(directory="out"):
    return json.loads(Path(directory, "metrics.json").read_text())


@pytest.mark.integration
def test_train_outputs(hedgerules, quick):
    result = hedgerules("train", *quick, "validation=auto")
    model = load("out/model.json")
    assert set(read_metrics()) >= SCORES | {"fit_seconds", "evaluations", "search_seconds"}
    assert [read_metrics()[key] for key in ("rows", "rules", "conditions")] == [
        240,
        model.n_rules_,
        model.n_conditions_,
    ]
    assert read_metrics()["accuracy"] > 0.75
    assert Path("out/rules.txt").read_text().strip() == model.rules_text().strip()
    assert model.rules_text().strip() in result.out and "5-fold cross-validation" in result.out
    assert len({load(file).n_conditions_ for file in Path("out/front").iterdir()}) > 1
    assert "last column 'status'" in result.err and "identifier" in result.err and "purpose  category" in result.err
    assert not list(Path("out").glob(".*"))
    assert hedgerules("rules", "model=out/model.json").out.strip() == model.rules_text().strip()


@pytest.mark.integration
def test_train_default_table(hedgerules, quick):
    hedgerules("train", *quick, "data.path=null", "output=null")
    (directory,) = Path("outputs").iterdir()
    assert read_metrics(directory)["rows"] == 569
    assert not SCORES & set(read_metrics(directory))


@pytest.mark.integration
def test_train_validation_preserves_model(hedgerules, quick):
    hedgerules("train", *quick, "output=plain")
    hedgerules("train", *quick, "validation=holdout", "engine.shards=3")
    assert Path("out/model.json").read_bytes() == Path("plain/model.json").read_bytes()


@pytest.mark.integration
def test_train_random_labels_score_at_chance(hedgerules, quick, credit):
    noise = credit.assign(status=np.random.default_rng(1).permutation(["bad", "good"] * 120))
    noise.to_csv("credit.csv", index=False)
    hedgerules("train", *quick, "learner=ifrg", "learner.selection_generations=20", "validation=auto")
    training_accuracy = fuzzy_core.load("out/model.json").score(noise, noise.status)
    assert read_metrics()["accuracy"] < min(0.6, training_accuracy - 0.05)


@pytest.mark.integration
def test_train_scores_test_path(hedgerules, quick, credit):
    credit.assign(status=credit.status.map({"bad": "good", "good": "bad"}))[:50].to_csv("test.csv", index=False)
    credit[50:].to_csv("credit.csv", index=False)
    assert "50 test rows" in hedgerules("train", *quick, "data.test_path=test.csv", "validation=auto").out
    assert read_metrics()["accuracy"] < 0.3


@pytest.mark.integration
def test_train_large_table_uses_holdout(hedgerules, quick, monkeypatch):
    monkeypatch.setattr(validation, "MAX_CROSS_VALIDATION_ROWS", 100)
    assert "48 held-out rows" in hedgerules("train", *quick, "validation=auto").out
    assert read_metrics()["rows"] == 240


@pytest.mark.integration
def test_train_too_few_rows_for_folds(hedgerules, quick):
    Path("credit.csv").write_text("x,class\n1,a\n2,a\n8,b\n9,b\n")
    assert "no held-out scores" in hedgerules("train", *quick, "validation=auto").err
    assert read_metrics()["rows"] == 4


@pytest.mark.integration
def test_train_special_characters_in_names(hedgerules, quick, credit):
    credit.rename(columns={"status": "kết quả, 1.10", "debt": "nợ [€]"}).to_csv("dữ liệu, (v2) [1].csv", index=False)
    names = ["data.path=dữ liệu, (v2) [1].csv", "data.target=kết quả, 1.10", "data.ignore=[nợ [€],id]"]
    hedgerules("train", *quick, *names, "output=ra & vào")
    model = load("ra & vào/model.json").model_
    assert model.target == "kết quả, 1.10" and "nợ [€]" not in model.used_columns


@pytest.mark.integration
@pytest.mark.parametrize(
    ("content", "override", "message"),
    [
        (None, "data.path=absent.csv", "absent.csv"),
        (None, "data.test_path=absent.csv", "absent.csv"),
        (None, "data.target=statsu", "Did you mean 'status'?"),
        (None, "data.ignore=[incom]", "Did you mean 'income'?"),
        (None, "output=credit.csv", "is a file"),
        (None, "output=credit.csv/out", "Not a directory"),
        (None, "output=nowhere://bucket/out", "Cannot open nowhere://bucket/out"),
        ("x,class\n1,a\n2,a\n3,a\n", "seed=0", "one class"),
        ("x,class\n", "seed=0", "no rows"),
        ("", "seed=0", "empty"),
    ],
)
def test_train_invalid_input_writes_nothing(hedgerules, quick, content, override, message):
    if content is not None:
        Path("credit.csv").write_text(content)
    result = hedgerules("train", *quick, "validation=auto", override, status=2)
    assert message in result.err.splitlines()[-1]
    assert not result.out and [path.name for path in Path().iterdir()] == ["credit.csv"]


@pytest.mark.integration
def test_sweep_continues_after_failed_job(hedgerules, quick):
    result = hedgerules("train", "-m", *quick, "data.target=nothing,status", "seed=0,1", status=2)
    assert sorted(path.name for path in Path("out").iterdir()) == ["2-target_status-seed_0", "3-target_status-seed_1"]
    assert load("out/3-target_status-seed_1/model.json").random_state == 1
    assert result.out.count("failed") == 2 and result.err.count("240 rows") == 1


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_train_64_bit_category_codes(hedgerules, quick, suffix):
    store = np.arange(300) % 3
    rows = pd.DataFrame({"store": 2**62 + store, "n": np.arange(300) % 7 - 1, "y": np.where(store == 1, "a", "b")})
    getattr(rows, f"to_{suffix}")(f"stores.{suffix}", index=False)
    data = [f"data.path=stores.{suffix}", "data.missing=[-1,2.5]"]
    summary = hedgerules("train", *quick, *data).err
    assert re.search("store +category +3 categories", summary) and re.search("n +number .*with blanks", summary)
    hedgerules("predict", "model=out/model.json", data[0], "output=scored.csv")
    assert pd.read_csv("scored.csv").prediction.tolist() == rows.y.tolist()
