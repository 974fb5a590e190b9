"""Assumptions about SQLite, PostgreSQL and Alembic."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import Column, Text, text, update
from sqlalchemy.exc import DBAPIError

from oncontour_core.errors import ConfigurationError
from oncontour_core.jobs import database, queries, retention, tables, transitions
from oncontour_core.jobs.leases import LeaseMonitor
from oncontour_core.jobs.series_summary import SeriesSummary
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store
from tests.support.backends import NEEDS_DISTRIBUTED_BACKENDS, create_database
from tests.support.errors import raises_code
from tests.support.jobs import CONTOURED_REPORT, get_job, submit_job


def test_migrations_match_tables_and_are_idempotent(store, settings):
    Store.open(settings).engine.dispose()
    with store.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_database_of_later_release_is_refused(store, settings):
    with store.engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with raises_code("database_too_new", ConfigurationError):
        Store.open(settings)


def test_migration_that_rebuilds_jobs_keeps_deliveries(store):
    job_id = submit_job(store, ["TPS"])
    with database.begin_migration(store.engine) as connection:
        operations = Operations(MigrationContext.configure(connection))
        with operations.batch_alter_table("jobs") as table:
            table.add_column(Column("more", Text))
            table.alter_column("comment", type_=Text, nullable=True)
    assert len(get_job(store, job_id).deliveries) == 1
    retention.delete_job(store, queries.find_row(store, job_id), "test")
    with store.engine.connect() as connection:
        assert connection.execute(tables.deliveries.select()).all() == []


@NEEDS_DISTRIBUTED_BACKENDS
def test_idle_transaction_loses_its_lock(tmp_path, postgres_port, monkeypatch):
    monkeypatch.setattr(database, "_IDLE_TRANSACTION_TIMEOUT_MS", 2000)
    url = create_database(postgres_port, "frozen")
    with Store.open(StoreSettings(data_dir=tmp_path, database_url=url)) as store:
        claimed = transitions.claim_job(store, submit_job(store), lease_seconds=-1)
        with store.engine.connect() as frozen:
            frozen.execute(update(tables.jobs).values(due_at=0))
            assert LeaseMonitor(store, timeout_seconds=60).requeue_stale_jobs() == [claimed.id]
            with pytest.raises(DBAPIError):
                frozen.commit()


@NEEDS_DISTRIBUTED_BACKENDS
def test_database_encoding_must_support_unicode(tmp_path, postgres_port):
    latin1_settings, sql_ascii_settings = (
        StoreSettings(
            data_dir=tmp_path, database_url=create_database(postgres_port, name, encoding=name)
        )
        for name in ("latin1", "sql_ascii")
    )
    with raises_code("database_encoding", ConfigurationError, match="LATIN1"):
        Store.open(latin1_settings)
    with Store.open(sql_ascii_settings) as store:
        claimed = transitions.claim_job(store, submit_job(store), lease_seconds=60)
        transitions.publish_result(
            store, claimed, CONTOURED_REPORT, None, SeriesSummary("1", "王^Größe", "", "")
        )
        assert get_job(store, claimed.id).patient_name == "王^Größe"
