"""Access files and directories on local disk or in object storage."""

import os
import re
import socket
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path, PurePosixPath
from posixpath import splitext
from typing import IO, Any
from urllib.parse import quote
from uuid import uuid4

import pyarrow as pa
from pyarrow import fs

from fuzzy_core.errors import InputError
from fuzzy_core.files import write_atomically

COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
S3_RETRIES = 10  # Exponential backoff from 50 ms, 25 s in total.
GCS_RETRY_SECONDS = 25  # The client library's default is 15 minutes.
TAIL_CHECKSUM_BYTES = 64 << 10

OBJECT_STORES = ("s3", "gcs", "abfs")  # These have no directories to create.

MAX_THREADS = 8
SMALL_FILE_BYTES = 256 << 10  # Up to this size, opening a file costs more than reading it.


@dataclass(frozen=True)
class SourceFile:
    """A stored file, with its size and modification time when listed. `name` is for messages, without credentials."""

    filesystem: fs.FileSystem = field(compare=False, repr=False)
    path: str
    name: str
    size: int
    mtime_ns: int | None
    partition: tuple[tuple[str, str], ...] = ()
    # Each cluster node may have a separate copy, with a different modification time.
    _mtime_by_host: dict[str, int | None] = field(default_factory=dict, compare=False, repr=False, kw_only=True)
    _tail_checksum: dict[str, int] = field(default_factory=dict, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        self._mtime_by_host.setdefault(self._get_host_key(), self.mtime_ns)

    @property
    def identity(self) -> tuple[object, ...]:
        """Everything besides the file's bytes that determines its rows."""
        return self.size, self.partition

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def compression(self) -> str | None:
        return COMPRESSION_BY_SUFFIX.get(splitext(self.path)[1].lower())

    @property
    def suffix(self) -> str:
        stem, suffix = splitext(self.path.lower())
        return splitext(stem)[1] if self.compression else suffix

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Open the raw bytes. Raise InputError if the file has changed, or cannot be read or decompressed."""
        with self._translate_errors():
            self._check_unchanged()
            with self.filesystem.open_input_file(self.path) as stream:
                try:
                    yield stream
                except InputError, pa.ArrowInvalid:
                    self._check_unchanged()  # A concurrent write is the more likely cause.
                    raise
            self._check_unchanged()

    def load_if_small(self) -> SourceFile:
        """Return a small file as a MemoryFile, so that detecting its layout and parsing it need one read."""
        if self.size > SMALL_FILE_BYTES or type(self) is not SourceFile:
            return self
        with self.open() as stream:
            content = stream.read()
        return MemoryFile(self.filesystem, self.path, self.name, self.size, self.mtime_ns, self.partition, content)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            raise InputError(f"Cannot read {self.name}: {str(error).strip()}") from None

    def _check_unchanged(self) -> None:
        info = self.filesystem.get_file_info(self.path)
        if info.type == fs.FileType.NotFound:
            raise InputError(f"{self.name} is gone, or this node cannot see it. A cluster needs shared storage.")
        first_mtime = self._mtime_by_host.setdefault(self._get_host_key(), info.mtime_ns)
        # An object store's listing may have a finer time resolution than its metadata for a single file.
        tolerance = 1 if self.is_local else 10**9
        if (
            info.size != self.size
            or abs((info.mtime_ns or 0) - (first_mtime or 0)) >= tolerance
            or self._has_tail_changed()
        ):
            raise InputError(f"{self.name} changed while it was being read. Run again once it is complete.")

    def _has_tail_changed(self) -> bool:
        """Compare a checksum of the file's tail (Parquet's footer), since a copy can preserve the modification time."""
        if not self.is_local:
            return False
        with self.filesystem.open_input_file(self.path) as stream:
            tail_size = min(TAIL_CHECKSUM_BYTES, self.size)
            checksum = zlib.crc32(stream.read_at(tail_size, self.size - tail_size))
        return self._tail_checksum.setdefault(self.path, checksum) != checksum

    def _get_host_key(self) -> str:
        return socket.gethostname() if self.is_local else ""


@dataclass(frozen=True)
class MemoryFile(SourceFile):
    """A small in-memory file that is pickled with its content."""

    content: bytes = field(default=b"", repr=False)

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        with self._translate_errors():
            yield pa.BufferReader(self.content)


def strip_credentials(path: str) -> str:
    """Remove the user, password and query from a URI. A local path is returned unchanged."""
    return re.sub(r"(?<=://)[^/:]*:[^@]*@", "", path).partition("?")[0] if "://" in path else path


class RetryingS3FileSystem(fs.S3FileSystem):
    """An S3 file system that retries transient errors. Pickling pyarrow's S3FileSystem drops its retry strategy."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(**options, retry_strategy=fs.AwsDefaultS3RetryStrategy(S3_RETRIES))
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return RetryingS3FileSystem, (self._options,)


class UriFileSystem(fs.SubTreeFileSystem):
    """A file system that is pickled as its URI. Pickling pyarrow's AzureFileSystem drops `credential_kind`."""

    def __init__(self, uri: str) -> None:
        super().__init__("", fs.FileSystem.from_uri(uri)[0])
        self._uri = uri

    @property
    def type_name(self) -> str:
        return str(self.base_fs.type_name)

    def __reduce__(self) -> tuple[Any, ...]:
        return UriFileSystem, (self._uri,)


def resolve_filesystem(path: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of a path or URI, and the path within it."""
    if "://" not in path:
        return fs.LocalFileSystem(), Path(path).expanduser().resolve().as_posix()
    filesystem, root = fs.FileSystem.from_uri(escape_uri(path))
    if filesystem.type_name == "s3":
        _, (options,) = filesystem.__reduce__()  # The only access to the options parsed from the URI.
        filesystem = RetryingS3FileSystem(options)
    elif filesystem.type_name == "gcs":
        _, (options,) = filesystem.__reduce__()
        timeout = options["retry_time_limit"] or timedelta(seconds=GCS_RETRY_SECONDS)
        filesystem = fs.GcsFileSystem(**options | {"retry_time_limit": timeout})
    elif filesystem.type_name == "abfs":
        filesystem = UriFileSystem(escape_uri(path))
    return filesystem, root.rstrip("/")


def escape_uri(uri: str) -> str:
    """Percent-encode the spaces and non-ASCII characters in `uri`."""
    return quote(uri, safe="%/:?&=@+")


@dataclass(frozen=True)
class Location:
    """A file or directory on any file system. `str(location)` is the user's path without credentials."""

    filesystem: fs.FileSystem = field(compare=False, repr=False)
    path: str
    name: str = field(compare=False)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str] | Location) -> Location:
        if isinstance(path, Location):
            return path
        text = os.fspath(path)
        name = strip_credentials(text)
        if re.match(r"\w{2,}:/(?!/)|mock:", text):  # s3:/ would create a local directory; mock: is not persistent.
            raise InputError(f"{name} is neither a path nor the URI of a store. Write one as in s3://bucket/folder.")
        try:
            return cls(*resolve_filesystem(text), name)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Cannot open {name}: {str(error).replace(escape_uri(text), name)}") from None

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, relative: str) -> Location:
        if relative == ".":
            return self
        return replace(self, path=f"{self.path}/{relative}", name=f"{self.name.rstrip('/')}/{relative}")

    @property
    def local_path(self) -> Path | None:
        return Path(self.path) if isinstance(self.filesystem, fs.LocalFileSystem) else None

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path).suffix.lower()

    def is_file(self) -> bool:
        return self._get_file_info().is_file

    def is_directory(self) -> bool:
        return self._get_file_info().type == fs.FileType.Directory

    def is_same_file(self, other: Location) -> bool:
        if self.local_path and other.local_path:
            return self.local_path.exists() and other.local_path.exists() and self.local_path.samefile(other.local_path)
        return self.path == other.path and self.filesystem.equals(other.filesystem)

    def get_size(self) -> int:
        return self._get_file_info().size or 0

    def list_files(self) -> list[str]:
        """List the names of the files directly in this directory, which need not exist."""
        with self._translate_errors("list"):
            infos = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(info.base_name for info in infos if info.is_file)

    def read_bytes(self) -> bytes:
        with self._translate_errors("read"), self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    def write_bytes(self, content: bytes) -> None:
        with self.open_writer() as file:
            file.write(content)

    @contextmanager
    def open_writer(self) -> Iterator[IO[bytes]]:
        """Open the file for writing, and create its parents. It appears only when the block succeeds."""
        if local := self.local_path:
            local.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(local) as temporary_path, temporary_path.open("wb") as file:
                yield file
            return
        # Through a local file: closing a remote stream would publish it, even after a failure.
        with tempfile.TemporaryDirectory(prefix="hedgerules-") as directory:
            with (temporary_path := Path(directory, "upload")).open("wb") as file:
                yield file
            with self._translate_errors("write"):
                if self.filesystem.type_name not in OBJECT_STORES:
                    self.filesystem.create_dir(self.path.rpartition("/")[0])
                fs.copy_files(str(temporary_path), self.path, destination_filesystem=self.filesystem)

    def delete_file(self) -> None:
        with self._translate_errors("remove"):
            self.filesystem.delete_file(self.path)

    def check_writable(self, as_directory: bool = False) -> None:
        """Raise InputError unless the location is writable, by creating and deleting an empty file."""
        if self.is_file() if as_directory else self.is_directory():
            problem = "is a file. Name a directory" if as_directory else "is a directory. Name a file in it"
            raise InputError(f"output={self} {problem}.")
        directory = self.path if as_directory else self.path.rpartition("/")[0]
        try:
            if self.local_path:
                nearest = next(path for path in (Path(directory or "/"), *Path(directory).parents) if path.exists())
                tempfile.TemporaryFile(dir=nearest).close()
            else:
                probe = replace(self, path=f"{directory}/.{uuid4().hex[:12]}.probe")
                probe.write_bytes(b"")
                with suppress(InputError):  # A role may be allowed to write and not to delete.
                    probe.delete_file()
        except OSError as error:
            raise InputError(f"Cannot write {self}: {error.strerror}. Choose another output=.") from None
        except InputError as error:
            raise InputError(f"{error}\nCheck the address and your credentials, or choose another output=.") from None

    def _get_file_info(self) -> fs.FileInfo:
        with self._translate_errors("open"):
            return self.filesystem.get_file_info(self.path)

    @contextmanager
    def _translate_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            cause = os.strerror(error.errno) + "." if isinstance(error, OSError) and error.errno else str(error).strip()
            raise InputError(f"Cannot {verb} {self}: {cause}") from None


def map_with_prefetch[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map `function` over `items` in order, on as many threads as Arrow has, which respects an actor's CPU limit."""
    threads = min(pa.cpu_count(), MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items, buffersize=threads)
