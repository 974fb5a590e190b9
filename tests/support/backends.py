"""Real PostgreSQL and Redis servers on loopback, and the fixture that runs a test in both modes."""

import os
import shutil
import signal
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support.environment import (
    find_free_port,
    find_program,
    run_in_background,
    run_program,
    wait_for_port,
    wait_until,
)

NEEDS_DISTRIBUTED_BACKENDS = pytest.mark.needs("initdb", "postgres", "redis-server")
MODES = ["one machine", pytest.param("many machines", marks=NEEDS_DISTRIBUTED_BACKENDS)]


class Postgres(ExitStack):
    """A PostgreSQL server in a temporary directory, which runs within its context."""

    def __init__(self, password="only-for-tests", port=None):
        super().__init__()
        self.port, self._password = port or find_free_port(), password
        # PostgreSQL will not run as root.
        self._user = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}

    def __enter__(self):
        directory = self._directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (directory / "password").write_text(self._password)
        if self._user:
            shutil.chown(directory, "nobody")
        options = ["--no-sync", "-E", "UTF8", "--no-locale", "-U", "oncontour"]
        authentication_options = ["-A", "scram-sha-256", "--pwfile", directory / "password"]
        run_program("initdb", directory / "data", *options, *authentication_options, **self._user)
        self.start()
        return self

    def start(self):
        """Start the server, or restart it after a crash."""
        (log := self._directory / "log").write_text("")
        network = ["-h", "127.0.0.1", "-p", self.port, "-k", ""]
        command = [find_program("postgres"), "-D", self._directory / "data", *network, "-F"]
        self.process = self.enter_context(run_in_background(command, log, **self._user))
        self.callback(self.process.send_signal, signal.SIGINT)  # SIGTERM would wait for clients
        wait_until(lambda: "ready to accept" in log.read_text())


@contextmanager
def run_postgres(password="only-for-tests", port=None):
    """Yield the port of a new server."""
    with Postgres(password, port) as server:
        yield server.port


def create_database(port, name, password="only-for-tests", encoding="UTF8"):
    """Create a database, and return its URL."""
    url = f"postgresql://oncontour:{password}@127.0.0.1:{port}"
    with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING {encoding}")
    return f"{url}/{name}"


@contextmanager
def run_redis(directory, port, *options):
    """Yield the process of a Redis server without persistence."""
    command = [find_program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with run_in_background([*command, *options], directory / "redis.log", cwd=directory) as process:
        wait_for_port(port)
        yield process


@pytest.fixture(scope="session")
def postgres_port():
    with run_postgres() as port:
        yield port


@pytest.fixture(scope="module", params=MODES)
def new_database(request):
    """A function that returns the URL of an empty database, or None for SQLite."""
    if request.param == "one machine":
        return lambda: None
    port = request.getfixturevalue("postgres_port")
    return lambda: create_database(port, f"test_{uuid.uuid4().hex}")
