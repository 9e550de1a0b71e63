"""Redact the credentials in URIs, for logs and MLflow."""

import re

_USER_INFO_PATTERN = re.compile(r"(?<=://)(?:[^\s/@]+|[^\s/:@]+:(?!\d+/)[^\s@]+)(?:@[^\s/@]*)*(?=@)")
_QUERY_SECRET_PATTERN = re.compile(
    r"([?&](?!credential_kind=)[\w.-]*(?:secret|token|password|pwd|key|sig|credential)[\w.-]*=)[^\s&'\"]+", re.I
)


def redact_secrets(text: str) -> str:
    return _QUERY_SECRET_PATTERN.sub(r"\1***", _USER_INFO_PATTERN.sub("***", text))
