"""Every command's output= and model= in object storage."""

import subprocess
import sys
from pathlib import Path

import boto3
import pytest

KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(scope="module")
def s3(serving):
    """Yield an S3 client, and a function that builds the URI of a key."""
    moto = [sys.executable, "-m", "moto.server", "--host=127.0.0.1"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in KEYS.items():
            patch.setenv(name, value)
        with serving(lambda port: [*moto, f"--port={port}"], stderr=subprocess.DEVNULL) as url:
            client = boto3.client("s3", endpoint_url=url, region_name="us-east-1")
            client.create_bucket(Bucket="risk")
            options = f"scheme=http&endpoint_override={url.removeprefix('http://')}&region=us-east-1"
            yield client, lambda key: f"s3://ann:hidden@{key}?{options}"


def test_commands_write_to_uri(hedgerules, quick, credit, s3):
    client, uri = s3
    model, table = f"model={uri('risk/run 1')}", "data.path=credit.csv"
    credit.assign(debt=credit.debt + 1).to_csv("later.csv", index=False)
    shown = [
        hedgerules("train", *quick, f"output={uri('risk/run 1')}"),
        hedgerules("evaluate", *quick, "validation=auto", "folds=2", f"output={uri('risk/cv')}"),
        hedgerules("predict", model, table, f"output={uri('risk/scored.csv')}"),
        hedgerules("rules", model, f"output={uri('risk/rules.txt')}"),
        hedgerules("edit", model, "threshold.bad=0.2", f"output={uri('risk/edited.json')}"),
        hedgerules("calibrate", model, "data.path=later.csv", f"output={uri('risk/sets.json')}"),
    ]
    assert all("s3://risk/" in done.out + done.err and "hidden" not in done.out + done.err for done in shown)
    assert sorted(path.name for path in Path().iterdir()) == ["credit.csv", "later.csv"]
    keys = {entry["Key"] for entry in client.list_objects_v2(Bucket="risk")["Contents"]}
    assert keys >= {"run 1/rules.txt", "cv/metrics.json", "rules.txt", "edited.json", "sets.json"}
    assert not any("probe" in key for key in keys)
    hedgerules("train", *quick)
    hedgerules("predict", "model=out", table, "output=scored.csv")
    for key, local in {"run 1/model.json": "out/model.json", "scored.csv": "scored.csv"}.items():
        assert client.get_object(Bucket="risk", Key=key)["Body"].read() == Path(local).read_bytes()

    assert "overwrite" in hedgerules("rules", model, f"output={uri('risk/run 1/model.json')}", status=2).err
    scored = uri("risk/scored.csv")
    assert "is the input" in hedgerules("predict", model, f"data.path={scored}", f"output={scored}", status=2).err


def test_commands_missing_bucket_or_model(hedgerules, quick, s3):
    error = hedgerules("train", *quick, f"output={s3[1]('absent/out')}", status=2).err
    assert "Cannot write s3://absent/out" in error and "240 rows" not in error and "hidden" not in error
    assert "s3://risk/none.json" in hedgerules("rules", f"model={s3[1]('risk/none.json')}", status=2).err
