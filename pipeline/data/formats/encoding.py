"""Read a file as UTF-8 text, whatever its compression and encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
import pyarrow.csv

from fuzzy_core.errors import InputError
from pipeline.config.schema import DataSettings
from pipeline.data.storage import SourceFile

HEAD_BYTES = 2 << 20
COMPRESSION_SAMPLE_BYTES = 64 << 10  # Recompressed to estimate the file's compression ratio.
# With more candidates, a few accented letters are often misdetected as another script.
CANDIDATE_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]

# Like surrogateescape, which rejects the bytes below 0x80 that an invalid UTF-16 sequence may hold.
_ESCAPE_HANDLER = "hedgerules.escape_byte"
_ESCAPED_BYTE = re.compile("[\udc00-\udcff]")


def _escape_byte(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error(_ESCAPE_HANDLER, _escape_byte)


class TextSource(Protocol):
    @property
    def file(self) -> SourceFile: ...

    def open(self) -> AbstractContextManager[pa.NativeFile]:
        """Open the text as a UTF-8 stream."""


@dataclass(frozen=True)
class FileText:
    file: SourceFile
    encoding: str = "utf-8"

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        with self.file.open() as stream:
            if self.file.compression:
                stream = pa.CompressedInputStream(stream, self.file.compression)
            try:
                is_utf8 = codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")
                yield stream if is_utf8 else pa.transcoding_input_stream(stream, self.encoding, "utf-8")
            except UnicodeError:
                raise _build_decoding_error(self.file, self.encoding) from None


def _build_decoding_error(file: SourceFile, encoding: str) -> InputError:
    """Name the first line that is invalid in `encoding`. Suggest cp1252 only if that decodes the whole file."""
    location = _find_invalid_byte(file, encoding) or "its content"
    if codecs.lookup(encoding).name == "utf-8" and not _find_invalid_byte(file, "cp1252"):
        hint = "Name its encoding, as in data.encoding=cp1252, or save it as UTF-8."
    else:
        hint = "Correct that line, or set data.encoding to the file's encoding."
    return InputError(f"{file.name} is not {encoding} text: cannot decode {location}. {hint}")


def _find_invalid_byte(file: SourceFile, encoding: str) -> str | None:
    """Describe the first byte that is invalid in `encoding`, with its line number."""
    with FileText(file).open() as stream, suppress(UnicodeError):  # UTF-16 raises for a missing byte order mark.
        for line_number, line in enumerate(io.TextIOWrapper(stream, encoding, _ESCAPE_HANDLER), 1):
            if not line.isascii() and (match := _ESCAPED_BYTE.search(line)):
                context = line[: match.start()][-30:]
                return f"byte 0x{ord(match[0]) - 0xDC00:02X} in line {line_number}, after {context!r}"
    return None


def open_as_text(file: SourceFile, settings: DataSettings, warnings: list[str]) -> tuple[FileText, TextHead]:
    """Return the file as text and its first lines. The encoding is `settings.encoding`, or else is detected."""
    text = FileText(file, settings.encoding or "utf-8")
    if not settings.encoding:
        with text.open() as stream:
            data = stream.read(HEAD_BYTES)
            if _is_utf8(data):
                return text, TextHead.from_prefix(data, stream, file)
        text = FileText(file, _detect_encoding(data, file, warnings))
    return text, TextHead.from_text(text)


def _is_utf8(data: bytes) -> bool:
    """Check for valid UTF-8 without NUL bytes. This common case avoids the slow import of chardet."""
    try:
        if not data.isascii():
            codecs.getincrementaldecoder("utf-8")().decode(data, final=len(data) < HEAD_BYTES)
    except UnicodeError:
        return False
    return b"\0" not in data


def _detect_encoding(data: bytes, file: SourceFile, warnings: list[str]) -> str:
    import chardet

    encoding = chardet.detect(data, max_bytes=HEAD_BYTES, include_encodings=CANDIDATE_ENCODINGS)["encoding"]
    if encoding is None and b"\0" not in data and "\ufffd" in data.decode("cp1252", "replace"):
        raise _build_decoding_error(file, "cp1252")
    if encoding is None:
        raise InputError(
            f"{file.name} is not CSV, Parquet, Feather, Excel, ARFF or KEEL, or it is damaged. "
            "If it is text, name its encoding, as in data.encoding=cp932."
        )
    if codecs.lookup(encoding).name == "cp1252":
        warnings.append(f"Read {file.name} as Windows-1252 text. If its letters look wrong, set data.encoding.")
    return "utf-8" if encoding == "ascii" else encoding


@dataclass(frozen=True)
class TextHead:
    """The first lines of a text as UTF-8, and an estimate of its total size in bytes."""

    data: bytes
    total_size: int

    @classmethod
    def from_text(cls, text: TextSource) -> TextHead:
        with text.open() as stream:
            head = cls.from_prefix(stream.read(HEAD_BYTES), stream, text.file)
            head.data.decode()  # Inside the block, a UnicodeError becomes an InputError.
            return head

    @classmethod
    def from_prefix(cls, data: bytes, stream: pa.NativeFile, file: SourceFile) -> TextHead:
        """Build the head from `data`, the first bytes read from `stream`."""
        if len(data) < HEAD_BYTES:
            return cls(data, len(data))
        sample = data[-COMPRESSION_SAMPLE_BYTES:]
        stored_size = len(pa.compress(sample, "gzip") if file.compression else sample)
        size = stream.size() if stream.seekable() else file.size * len(sample) // stored_size
        return cls(data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1], max(size, len(data)))

    def estimate_row_count(self, body_offset: int) -> int:
        sample = self.data[body_offset : body_offset + HEAD_BYTES // 4]
        line_count = max(sample.count(b"\n"), sample.count(b"\r")) + (sample[-1:] not in b"\r\n")
        return line_count * (self.total_size - body_offset) // max(len(sample), 1)
