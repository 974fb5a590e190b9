"""Opening SQLite or PostgreSQL, and bringing its schema up to date."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DatabaseError

from oncontour_core.errors import ConfigurationError

if TYPE_CHECKING:
    import psycopg

_MIGRATIONS_DIRECTORY = Path(__file__).parent / "migrations"
_MIGRATION_LOCK = _APPLICATION_ID = 0x6F6E636F  # "onco"
_IDLE_TRANSACTION_TIMEOUT_MS = 10_000


def open_database(url: URL) -> Engine:
    """Open the database for writing, and migrate it. Raise `ConfigurationError` if that fails."""
    engine = _create_engine(url)
    is_sqlite = engine.dialect.name == "sqlite"
    event.listen(engine, "connect", _set_up_sqlite if is_sqlite else _set_up_postgresql)
    try:
        with begin_migration(engine) as connection:
            read_revision(connection)
            migrate_schema(connection)
    except DatabaseError as error:
        raise ConfigurationError(
            f"The database cannot be opened: {error.orig}", code="database_error"
        ) from error
    return engine


def open_read_only(url: URL) -> Engine:
    """Return an engine that can neither create, migrate nor change the database."""
    if url.get_backend_name() == "sqlite":
        uri = Path(str(url.database)).absolute().as_uri()
        return _create_engine(url.set(database=uri, query={"mode": "ro", "uri": "true"}))
    return _create_engine(url, execution_options={"postgresql_readonly": True})


def open_backup_database(path: Path) -> Engine:
    """Create an SQLite database that is one file, and that `is_backup_database` recognises."""
    engine = _create_engine(URL.create("sqlite", database=str(path)))
    event.listen(engine, "connect", _set_up_backup)
    return engine


def is_backup_database(connection: Connection) -> bool:
    """Return whether `open_backup_database` created this SQLite database."""
    return bool(connection.exec_driver_sql("PRAGMA application_id").scalar() == _APPLICATION_ID)


def read_revision(connection: Connection) -> str | None:
    """Return the schema revision, if any. Raise `ConfigurationError` if it is a later release's."""
    revision = MigrationContext.configure(connection).get_current_revision()
    known_revisions = [
        script.revision for script in ScriptDirectory(_MIGRATIONS_DIRECTORY).walk_revisions()
    ]
    if revision and revision not in known_revisions:
        raise ConfigurationError(
            f"The database is from a later release (revision {revision}). Upgrade oncontour.",
            code="database_too_new",
        )
    return revision


@contextmanager
def begin_migration(engine: Engine) -> Iterator[Connection]:
    """Yield a transaction that holds the migration lock, as several processes start together."""
    try:
        with engine.begin() as connection:
            if engine.dialect.name == "sqlite":
                # Alembic alters a table by dropping it, which would cascade to other tables.
                connection.exec_driver_sql("PRAGMA foreign_keys=OFF")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql("SET idle_in_transaction_session_timeout = 0")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            yield connection
    finally:
        engine.dispose()  # so that the pool does not reuse a connection with these settings


def migrate_schema(connection: Connection, revision: str = "head") -> None:
    """Upgrade the schema to `revision`, on a connection from `begin_migration`."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS_DIRECTORY).replace("%", "%%"))
    command.upgrade(config, revision)


def _create_engine(url: URL, **options: Any) -> Engine:
    options["hide_parameters"] = True  # errors are logged, and parameters hold patients' names
    if url.get_backend_name() == "sqlite":
        return create_engine(url, connect_args={"timeout": 30}, **options)
    return create_engine(
        url.set(drivername="postgresql+psycopg"),
        pool_pre_ping=True,
        client_encoding="utf8",
        connect_args={"connect_timeout": 5, "tcp_user_timeout": 30_000},
        **options,
    )


def _set_up_backup(connection: sqlite3.Connection, _record: object) -> None:
    for pragma in (f"application_id={_APPLICATION_ID}", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _set_up_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _set_up_postgresql(connection: "psycopg.Connection", _record: object) -> None:
    if (encoding := connection.info.parameter_status("server_encoding")) not in (
        "UTF8",
        "SQL_ASCII",
    ):
        connection.close()
        raise ConfigurationError(
            f"database_url: the database's encoding is {encoding}, which cannot hold every "
            "patient's name. Use one with ENCODING UTF8.",
            code="database_encoding",
        )
    # A host that crashes in a transaction would hold its locks until the TCP keepalive timeout.
    connection.execute(f"SET idle_in_transaction_session_timeout = {_IDLE_TRANSACTION_TIMEOUT_MS}")
    connection.commit()
