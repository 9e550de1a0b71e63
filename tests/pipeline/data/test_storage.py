"""Object storage, against an S3-compatible server on loopback."""

import pickle
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from pyarrow import csv, fs, parquet

from fuzzy_core.errors import InputError
from fuzzy_core.shards import LocalShards
from pipeline.config.secrets import redact_secrets
from pipeline.data import DataSettings, open_table, plan_table, storage
from pipeline.data.storage import Location
from tests.gateway import run_proxy

TABLE = pa.table({"n": range(3_000), "note": ["two\nlines", "one"] * 1_500, "y": ["a", "b", "c"] * 1_000})
SECRET = "dummy-secret"


@pytest.fixture(scope="module")
def uri(serving):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        pytest.MonkeyPatch.context() as patch,
        serving(lambda port: [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], **quiet) as url,
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        options = f"region=us-east-1&scheme=http&endpoint_override={url.removeprefix('http://')}"

        def make_uri(key):
            return f"s3://dummy:{SECRET}@tables/{key}?{options}"

        store, _ = fs.FileSystem.from_uri(make_uri("") + "&allow_bucket_creation=true")
        store.create_dir("tables")
        with store.open_output_stream("tables/my loans.csv.gz") as stream:
            csv.write_csv(TABLE, stream)
        for part in range(3):
            rows = TABLE.slice(1_000 * part, 1_000)
            parquet.write_table(rows, f"tables/parts/{part}.parquet", filesystem=store, row_group_size=300)
        yield make_uri


@pytest.mark.parametrize("key", ["my loans.csv.gz", "parts", "parts/"])
def test_s3_sharded_read(uri, gather, key):
    plan = plan_table(DataSettings(uri(key)))
    shards = open_table(plan, lambda parts: LocalShards(pickle.loads(pickle.dumps(parts))), shards=4)
    table = gather(shards, plan)
    assert table.columns == TABLE.to_pydict()
    assert min(table.shard_rows) > 600
    assert SECRET not in repr((plan.name, plan.file_paths, plan.warnings, plan.split_into_parts(1)[0].file_slices))


def test_s3_missing_object_redacts_credentials(uri):
    with pytest.raises(InputError, match=r"^s3://tables/nothing\.csv does not exist"):
        plan_table(DataSettings(uri("nothing.csv")))


def test_s3_delta_table(uri, read, tmp_path):
    write_deltalake(tmp_path, TABLE[:10])
    write_deltalake(tmp_path, TABLE, mode="overwrite")
    store, root = fs.FileSystem.from_uri(uri("delta"))
    fs.copy_files(str(tmp_path), root, destination_filesystem=store)
    assert read(uri("delta"), shards=2).columns == TABLE.to_pydict()


class FlakyProxy(BaseHTTPRequestHandler):
    """Forward requests to `server.store`, but respond with 503 until `server.down_until`."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding") == "chunked" and not body.endswith(b"\r\n0\r\n\r\n"):
            body += self.rfile.readline()
        if time.monotonic() < self.server.down_until:
            self.server.error_count += 1
            return self.send_error(503)
        store = HTTPConnection(self.server.store)
        store.request(self.command, self.path, body, headers=dict(self.headers))
        with store.getresponse() as response:
            self.send_response_only(response.status)
            for header in response.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.read())
        store.close()

    do_HEAD = do_PUT = do_POST = do_GET


@pytest.fixture
def proxy(uri):
    with ThreadingHTTPServer(("127.0.0.1", 0), FlakyProxy) as server:
        server.store, server.down_until, server.error_count = uri("").rpartition("=")[2], 0, 0
        server.uri = lambda key: uri(key).replace(server.store, f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_read_retries_transient_errors(proxy, gather):
    plan = plan_table(DataSettings(proxy.uri("parts")))
    proxy.down_until = time.monotonic() + 6
    shards = open_table(plan, lambda parts: LocalShards(pickle.loads(pickle.dumps(parts))))
    assert gather(shards, plan).columns == TABLE.to_pydict()
    assert proxy.error_count > 3


def test_write_retries_transient_errors(proxy, uri):
    output = Location.from_path(proxy.uri("out/model.json"))
    proxy.down_until = time.monotonic() + 3
    output.write_bytes(b"{}")
    assert Location.from_path(uri("out/model.json")).read_bytes() == b"{}"
    assert proxy.error_count


def test_gcs_retries_end_at_timeout(monkeypatch):
    monkeypatch.setattr(storage, "GCS_RETRY_SECONDS", 1)
    with run_proxy(None, lambda _: 503) as server:
        uri = f"gs://anonymous@tables/a.csv?scheme=http&endpoint_override={server.removeprefix('http://')}"
        for query, expected_seconds in [("", 1), ("&retry_limit_seconds=7", 7)]:
            filesystem = pickle.loads(pickle.dumps(storage.resolve_filesystem(uri + query)[0]))
            assert filesystem.__reduce__()[1][0]["retry_time_limit"].total_seconds() == expected_seconds
        with pytest.raises(InputError, match=r"Cannot open gs://.*tables/a\.csv"):
            plan_table(DataSettings(uri))


class AzureBlobHandler(BaseHTTPRequestHandler):
    """Serves `CONTENT` as every blob, and records each request's Authorization header."""

    CONTENT = b"n,y\n1,a\n2,b\n"

    def do_GET(self):
        self.server.authorizations.append(self.headers.get("Authorization"))
        start, _, end = self.headers.get("x-ms-range", "bytes=0-").removeprefix("bytes=").partition("-")
        body = self.CONTENT[int(start) : int(end) + 1 if end else None]
        self.send_response(206 if end else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Range", f"bytes {start}-{int(start) + len(body) - 1}/{len(self.CONTENT)}")
        for name in ("Last-Modified", "x-ms-creation-time"):
            self.send_header(name, "Mon, 01 Jan 2024 00:00:00 GMT")
        for header in {"ETag": '"1"', "x-ms-blob-type": "BlockBlob", "x-ms-server-encrypted": "false"}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_azure_credential_kind_survives_pickling():
    with ThreadingHTTPServer(("127.0.0.1", 0), AzureBlobHandler) as server:
        server.authorizations = []
        uri = f"abfs://account@127.0.0.1:{server.server_port}/tables/a.csv?enable_tls=false&credential_kind=anonymous"
        filesystem, path = pickle.loads(pickle.dumps(storage.resolve_filesystem(uri)))
        # Before any request: the default credential would ask a metadata service.
        assert filesystem.base_fs.equals(fs.FileSystem.from_uri(uri)[0]) and filesystem.type_name == "abfs"
        threading.Thread(target=server.serve_forever).start()
        try:
            with filesystem.open_input_file(path) as stream:
                assert stream.read() == AzureBlobHandler.CONTENT
        finally:
            server.shutdown()
    assert set(server.authorizations) == {None}
    assert redact_secrets(uri).endswith("credential_kind=anonymous")
