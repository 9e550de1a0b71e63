import io
import json
import sys

import pytest

from pipeline.cli import main
from pipeline.console import sanitize_streams

CONTROL_SEQUENCES = "\x1b[2J\x1b]0;title\x07\x9b31m\u202e"


@pytest.mark.integration
def test_control_characters_are_escaped(hedgerules, quick, credit):
    rows = credit.assign(purpose=CONTROL_SEQUENCES + credit.purpose, status=credit.status + CONTROL_SEQUENCES + "x")
    rows.rename(columns={"debt": f"debt{CONTROL_SEQUENCES}x"}).to_csv("credit.csv", index=False)
    model = "model=out/model.json"
    results = [
        hedgerules("train", *quick),
        hedgerules("rules", model),
        hedgerules("rules", model, "format=sql", "table=t"),
        hedgerules("explain", model, "data.path=credit.csv"),
        hedgerules("train", *quick, f"data.path={CONTROL_SEQUENCES}.csv", status=2),
    ]
    for result in results:
        assert not set("\x1b\x07\x9b\u202e") & set(result.out + result.err)
        assert r"\x1b[2J" in result.out + result.err


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "ascii"])
def test_output_supports_any_encoding(hedgerules, quick, credit, monkeypatch, encoding):
    def capture_stdout(*arguments):
        with monkeypatch.context() as patch:
            for name in ("stdout", "stderr"):
                patch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), encoding))
            assert main(arguments) == 0
            return sys.stdout.buffer.getvalue()

    credit.rename(columns={"debt": "nợ"}).to_csv("credit.csv", index=False)
    assert rb"n\u1ee3" in capture_stdout("train", *quick, "learner.language=vi")
    assert '"nợ"' in capture_stdout("rules", "model=out/model.json", "format=sql", "table=t").decode("utf-8")


def test_json_output_survives_ascii_stream(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    with sanitize_streams():
        print(json.dumps(text := f"é nợ 🙂 {CONTROL_SEQUENCES}", ensure_ascii=False), flush=True)
    assert json.loads(stream.buffer.getvalue()) == text
