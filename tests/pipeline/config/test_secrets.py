import pytest

from pipeline.config.secrets import redact_secrets


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at postgresql://ann:hunter2@db/mlflow now", "at postgresql://***@db/mlflow now"),
        ("https://ann:p@ss@host:5000", "https://***@host:5000"),
        ("s3://KEY:se/cr+et@bucket/a.csv", "s3://***@bucket/a.csv"),
        ("s3://bucket/a.csv?region=eu&secret_key=abc", "s3://bucket/a.csv?region=eu&secret_key=***"),
        ("http://host:5000/models/credit@champion", "http://host:5000/models/credit@champion"),
        ("sqlite:////home/ann@corp/mlflow.db", "sqlite:////home/ann@corp/mlflow.db"),
    ],
)
def test_redact_secrets_only_credentials(text, expected):
    assert redact_secrets(text) == expected
