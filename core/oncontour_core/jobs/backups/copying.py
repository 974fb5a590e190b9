"""Copying rows and files, in either direction."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from sqlalchemy import JSON, Connection, MetaData, Table, func, insert, select

from oncontour_core.errors import OncontourError
from oncontour_core.files import replace_atomically
from oncontour_core.jobs.data_directory import create_directory

_EXCLUDED_TABLES = ("alembic_version", "workers")
_BATCH_ROW_COUNT = 500
_CHUNK_BYTES = 2**20


def reflect_tables(connection: Connection) -> list[Table]:
    """Return the tables that a backup holds, at the database's own revision, parents first."""
    metadata = MetaData()
    metadata.reflect(connection)
    for table in metadata.tables.values():
        for column in table.columns:
            if isinstance(column.type, JSON):
                column.type = JSON(none_as_null=True)
    return [table for table in metadata.sorted_tables if table.name not in _EXCLUDED_TABLES]


def copy_rows(source: Connection, target: Connection, tables: Iterable[Table]) -> None:
    """Fill the empty `tables` of `target`. Raise `OncontourError` if a row count then differs."""
    for table in tables:
        rows = source.execute(select(table).execution_options(yield_per=_BATCH_ROW_COUNT))
        for batch in rows.mappings().partitions():
            target.execute(insert(table), list(map(dict, batch)))
        if count_rows(source, table) != count_rows(target, table):
            raise OncontourError(
                f"The table {table.name} was not copied whole.", code="copy_mismatch"
            )
        if target.dialect.name == "postgresql" and "number" in table.c:
            sequence = func.pg_get_serial_sequence(table.name, "number")
            target.execute(select(func.setval(sequence, func.max(table.c.number))))


def count_rows(connection: Connection, table: Table) -> int:
    """Return the number of rows in `table`."""
    return connection.execute(select(func.count()).select_from(table)).scalar_one()


def copy_file(source: Path, target: Path) -> str:
    """Copy `source` safely to disk, creating `target`'s parents, and return its SHA-256."""
    digest = hashlib.sha256()
    with source.open("rb") as original:
        if not target.parent.is_dir():
            for parent in reversed(target.parents):
                create_directory(parent)
        with replace_atomically(target) as copy:
            while chunk := original.read(_CHUNK_BYTES):
                digest.update(chunk)
                copy.write(chunk)
    return digest.hexdigest()
