"""Data directories as releases left them. Each must migrate, back up and restore intact."""

import json
import shutil
from pathlib import Path

import pytest
from sqlalchemy import MetaData, create_engine, func, make_url, select

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.prompts import decode_prompts, format_near
from oncontour_core.jobs import backups, scans
from oncontour_core.jobs.database import begin_migration, migrate_schema
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store
from tests.support.environment import wait_until
from tests.support.errors import raises_code
from tests.support.patients import MODEL
from tests.support.service import (
    FINISHED_STATUSES,
    PlanningSystem,
    Service,
    get_roi_names,
    make_route,
)

ARCHIVES = sorted(Path(__file__).parent.glob("data-*.zip"))


def unpack_data_directory(archive, data_directory, url):
    """Unpack `archive`, and return its rows by table. With `url`, move them to PostgreSQL."""
    shutil.unpack_archive(archive, data_directory)
    engine, metadata = create_engine(f"sqlite:///{data_directory}/database/jobs.db"), MetaData()
    metadata.reflect(engine)
    with engine.connect() as connection:
        rows = {table: read_rows(connection, table) for table in metadata.sorted_tables}
    engine.dispose()
    ((revision,),) = [row.values() for row in rows.pop(metadata.tables["alembic_version"])]
    if url:
        shutil.rmtree(data_directory / "database")
        with begin_migration(
            create_engine(make_url(url).set(drivername="postgresql+psycopg"))
        ) as target:
            migrate_schema(target, revision)
            for table, table_rows in rows.items():
                for row in table_rows:  # one by one, or an absent report would become JSON's null
                    target.execute(
                        table.insert(),
                        {name: value for name, value in row.items() if value is not None},
                    )
                if "number" in table.c:
                    sequence = func.pg_get_serial_sequence(table.name, "number")
                    target.execute(select(func.setval(sequence, func.max(table.c.number))))
    return rows


def read_rows(connection, table):
    return list(
        map(dict, connection.execute(select(table).order_by(*table.primary_key)).mappings())
    )


def contains_values(actual, stored):
    """Return whether `actual` equals `stored`, apart from keys that a later release added."""
    if isinstance(stored, dict):
        return all(
            key in actual and contains_values(actual[key], value) for key, value in stored.items()
        )
    if isinstance(stored, list):
        return len(actual) == len(stored) and all(map(contains_values, actual, stored))
    return actual == stored


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_migrations_keep_every_row(archive, tmp_path, new_database):
    rows = unpack_data_directory(archive, tmp_path, url := new_database())
    assert all(
        table_rows for table, table_rows in rows.items() if table.name != "pending_deletions"
    )
    store = Store.open(StoreSettings(data_dir=tmp_path, database_url=url))
    with store:
        migrated_rows = read_all_rows(store.engine.url)
    for row in (*migrated_rows["jobs"], *migrated_rows["hints"]):
        row["near"] = format_near(decode_prompts(row["prompts"] or []))  # a column until 0003
    for table, expected in rows.items():
        actual = [
            {column.name: row[column.name] for column in table.c}
            for row in migrated_rows[table.name]
        ]
        assert actual == expected, table.name


def read_all_rows(url):
    """Return the rows by table name, including the schema revision."""
    engine, metadata = create_engine(url), MetaData()
    metadata.reflect(engine)
    with engine.connect() as connection:
        rows = {table.name: read_rows(connection, table) for table in metadata.sorted_tables}
    engine.dispose()
    return rows


def test_backup_and_refused_restore_do_not_migrate_schema(tmp_path, new_database):
    unpack_data_directory(ARCHIVES[0], data_directory := tmp_path / "data", url := new_database())
    settings, backup = StoreSettings(data_dir=data_directory, database_url=url), tmp_path / "backup"
    site_url = (url or f"sqlite:///{data_directory}/database/jobs.db").replace(
        "sql:", "sql+psycopg:"
    )
    before = read_all_rows(site_url)
    assert backups.create_backup(settings, backup) == len(before["jobs"])
    with raises_code("site_not_empty", UnusableInput):
        backups.restore_backup(backup, settings)
    assert read_all_rows(site_url) == before
    arrivals = [row | {"clean": False} for row in before["arrivals"]]
    expected = before | {"workers": [], "arrivals": arrivals}
    assert read_all_rows(f"sqlite:///{backup}/database/jobs.db") == expected
    restored = StoreSettings(data_dir=tmp_path / "restored", database_url=new_database())
    assert backups.restore_backup(backup, restored) == len(before["jobs"])


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_restored_service_gives_same_responses_and_resumes_work(
    archive, tmp_path, new_database, monkeypatch
):
    monkeypatch.delenv("ONCONTOUR_MODELS_DIR")
    unpack_data_directory(archive, stored_directory := tmp_path / "old", None)
    responses, url = json.loads((stored_directory / "answers.json").read_text()), new_database()
    backups.restore_backup(
        stored_directory, StoreSettings(data_dir=tmp_path / "data", database_url=url)
    )
    tps = PlanningSystem()
    settings = {
        "default_model": MODEL,
        "routes": [make_route(port=tps.port, model=MODEL)],
        "dicom": {"resend_seconds": 0.1},
        "worker": {"lease_seconds": 3},
        "keep_images_days": 18_000,
    }
    with tps.run_scp(), Service(tmp_path, url, **settings) as service:
        for stored in responses["/jobs"]["jobs"]:
            job = service.wait_for_job(stored["id"])
            if stored["status"] not in FINISHED_STATUSES:
                assert job["status"] == "contoured"
                continue
            final_deliveries = [
                delivery for delivery in stored["deliveries"] if delivery["status"] != "pending"
            ]
            assert contains_values(
                job | {"deliveries": job["deliveries"][: len(final_deliveries)]},
                stored | {"deliveries": final_deliveries},
            )
            for path in (stored_directory / "results" / job["id"]).glob("rtstruct-*"):
                assert service.http.get(f"/jobs/{job['id']}/rtstruct").content == path.read_bytes()
                assert service.http.get(f"/jobs/{job['id']}/views").is_success
                assert service.http.get(f"/jobs/{job['id']}/nifti").is_success
        entries = service.http.get("/audit?limit=500").json()["entries"]
        stored = responses["/audit?limit=500"]["entries"]
        assert contains_values(entries[-len(stored) :], stored)

        # The pending result, the running job and the interrupted series are delivered.
        wait_until(lambda: service.get_metric('deliveries{status="delivered"}') == 6)
        names = [get_roi_names(dataset)[0] for dataset, _ in tps._received]
        assert sorted(name[:7] for name in names) == ["AI_REFU", "GTVp^AI", "GTVp^AI"]
        wait_until(lambda: service.http.get("/quality").json()["models"][0]["cases"] == 2)
    assert [
        scans.load_grid(path).shape_zyx for path in stored_directory.glob("results/*/grid.npz")
    ] == [(10, 32, 32)]
