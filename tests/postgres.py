"""A temporary PostgreSQL server that listens only on a private Unix socket."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

# Each database's encoding. The locale is C, where LOWER maps only A to Z. SQL_ASCII treats text as bytes.
DATABASE_ENCODINGS = {"utf8": "UTF8", "bytes": "SQL_ASCII"}


def _find_executable(name):
    """Find a PostgreSQL program on PATH or in Debian's versioned directory."""
    path = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    assert path, "These tests need PostgreSQL's server."
    return str(path)


@contextmanager
def run_postgres_server():
    """Yield a connection string for each database in `DATABASE_ENCODINGS`."""
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL cannot run as root.
    with tempfile.TemporaryDirectory(prefix="pg") as directory:  # tmp_path is too long for a socket path.
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments):
            subprocess.run(
                [_find_executable(name), *arguments], user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL
            )

        run_program("initdb", "--pgdata=data", "--locale=C", "--auth=trust", "--username=test", "--no-sync")
        options = f"-c listen_addresses= -c unix_socket_directories={directory} -c fsync=off"
        run_program("pg_ctl", "start", "--pgdata=data", "--log=log", "--wait", f"--options={options}")
        try:
            for name, encoding in DATABASE_ENCODINGS.items():
                run_program(
                    "createdb", f"--host={directory}", "--username=test", "--template=template0", "-E", encoding, name
                )
            yield {
                name: f"host={directory} user=test dbname={name} client_encoding=utf8" for name in DATABASE_ENCODINGS
            }
        finally:
            run_program("pg_ctl", "stop", "--pgdata=data", "--mode=immediate", "--wait")
