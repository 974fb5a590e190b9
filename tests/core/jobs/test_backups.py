import json
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from sqlalchemy import select

from oncontour_core.errors import ConfigurationError, UnusableInput
from oncontour_core.jobs import backups, queries, retention, site_record, tables
from oncontour_core.jobs.backups import creation, staging
from oncontour_core.jobs.data_directory import SQLITE_PATH
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store
from tests.support.backends import NEEDS_DISTRIBUTED_BACKENDS, create_database
from tests.support.environment import ONCONTOUR_COMMAND, ROOT, run_program, wait_until
from tests.support.errors import raises_code
from tests.support.jobs import finish_job, get_job, submit_job
from tests.support.patients import MODEL, install_model


@pytest.fixture
def target_settings(tmp_path, new_database):
    return StoreSettings(data_dir=tmp_path / "elsewhere", database_url=new_database())


@pytest.fixture
def sqlite_store(tmp_path):
    """A store with one finished job."""
    with Store.open(StoreSettings(data_dir=tmp_path / "site")) as store:
        finish_job(store, submit_job(store))
        yield store


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def read_rows(store):
    with store.engine.connect() as connection:
        return [
            connection.execute(select(table).order_by(*table.primary_key)).all()
            for table in tables.metadata.sorted_tables
        ]


def find_first(directory, pattern):
    return min(directory.glob(pattern))


def halve_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def assert_restore_refused(backup, tmp_path):
    settings = StoreSettings(data_dir=tmp_path / "restored")
    with raises_code("backup_damaged", UnusableInput):
        backups.restore_backup(backup, settings)
    assert {path.name for path in read_files(settings.data_dir)} <= {"gateway.lock"}


def test_restore_reproduces_site_and_leaves_backup_unchanged(
    store, settings, target_settings, tmp_path
):
    finish_job(store, submit_job(store, ["A", "B"]))
    submit_job(store, ["A"])
    install_model(tmp_path / "models")
    backup = tmp_path / "backup"
    with store.acquire_exclusive_lock():
        assert backups.create_backup(settings, backup, models_directory=tmp_path / "models") == 2
    (backup / "scans" / ".DS_Store").touch()
    before = read_files(backup)
    assert (
        backups.restore_backup(backup, target_settings, models_directory=tmp_path / "new models")
        == 2
    )
    assert (read_files(backup), backup.stat().st_mode & 0o777) == (before, 0o700)
    for name in ("scans", "results"):
        assert (
            read_files(target_settings.data_dir / name)
            == read_files(settings.data_dir / name)
            != {}
        )
    assert read_files(tmp_path / "new models") == read_files(tmp_path / "models")
    with Store.open(target_settings) as restored:
        assert read_rows(restored) == read_rows(store)
        assert queries.find_row(restored, submit_job(restored, ["A"])).number == 3


def test_concurrent_changes_leave_no_partial_job_in_backup(
    store, settings, target_settings, tmp_path, monkeypatch
):
    earlier, expired = (finish_job(store, submit_job(store)) for _ in range(2))
    deleted = finish_job(store, submit_job(store, supersedes=earlier))
    queued = submit_job(store, ["TPS"])
    incoming_values = {
        "route": "R",
        "series_instance_uid": "1.2",
        "source": "c-store",
        "sender": "CT",
    }
    with store.engine.begin() as connection:
        connection.execute(
            tables.arrivals.insert().values(id="arriving", transfer_ok=True, **incoming_values)
        )
    copy_job_files = creation._copy_job_files

    def modify_site_then_copy(*arguments):
        retention.delete_job(store, queries.find_row(store, deleted), "test")
        retention.erase_images(store, expired)
        finish_job(store, submit_job(store))
        finish_job(store, queued)
        copy_job_files(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(creation, "_copy_job_files", modify_site_then_copy)
        backups.create_backup(settings, tmp_path / "backup")
    assert backups.restore_backup(tmp_path / "backup", target_settings) == 3
    with Store.open(target_settings) as restored, restored.engine.connect() as connection:
        assert {path.name for path in restored.scans_directory.iterdir()} == {earlier, queued}
        assert get_job(restored, earlier).superseded_by is None
        assert not get_job(restored, expired).has_images
        assert get_job(restored, finish_job(restored, queued)).deliveries[0].status == "pending"
        assert connection.scalars(select(tables.arrivals.c.transfer_ok)).all() == [False]


def test_backup_and_restore_refuse_invalid_directories(store, settings, target_settings, tmp_path):
    submit_job(store)
    backups.create_backup(settings, backup := tmp_path / "backup")
    for expected_code, action in {
        "output_exists": lambda: backups.create_backup(settings, backup),
        "backup_inside_source": lambda: backups.create_backup(
            settings, store.scans_directory / "backup"
        ),
        "data_dir_unused": lambda: backups.create_backup(target_settings, tmp_path / "other"),
        "not_a_backup": lambda: backups.restore_backup(tmp_path, target_settings),
        "site_not_empty": lambda: backups.restore_backup(backup, settings),
    }.items():
        with raises_code(expected_code, UnusableInput):
            action()
    with (
        Store.open(target_settings) as locked_store,
        locked_store.acquire_exclusive_lock(),
        raises_code("data_dir_locked", ConfigurationError),
    ):
        backups.restore_backup(backup, target_settings)


@NEEDS_DISTRIBUTED_BACKENDS
def test_backup_refuses_database_of_another_site(tmp_path, postgres_port):
    data_dir = tmp_path / "data"
    own, unused, foreign = (
        StoreSettings(data_dir=data_dir, database_url=create_database(postgres_port, name))
        for name in ("backup_own", "backup_unused", "backup_foreign")
    )
    without_url = StoreSettings(data_dir=data_dir)

    def assert_refused(settings, expected_code):
        with raises_code(expected_code, UnusableInput):
            backups.create_backup(settings, tmp_path / "backup")
        assert list(tmp_path.glob("*backup*")) == []

    with Store.open(own) as store:
        finish_job(store, submit_job(store))
    with Store.open(foreign.model_copy(update={"data_dir": tmp_path / "other"})) as store:
        submit_job(store)
    assert_refused(without_url, "database_not_found")
    assert not (data_dir / SQLITE_PATH).exists()
    assert_refused(unused, "database_unused")
    assert_refused(foreign, "database_mismatch")
    with Store.open(without_url):
        assert_refused(without_url, "database_mismatch")
    site_record.write_record(own, None)
    assert_refused(without_url, "database_kind_mismatch")
    assert backups.create_backup(own, tmp_path / "backup") == 1


@pytest.mark.parametrize("name", ["results", "scans"])
def test_backup_refuses_site_with_missing_job_files(sqlite_store, tmp_path, monkeypatch, name):
    monkeypatch.setattr(creation, "_ERASURE_WAIT_SECONDS", 0)
    find_first(sqlite_store.settings.data_dir, f"{name}/*/*").unlink()
    with raises_code("job_files_missing", UnusableInput):
        backups.create_backup(sqlite_store.settings, tmp_path / "backup")
    assert list(tmp_path.glob("*backup*")) == []


def drop_manifest_entry(backup):
    content = json.loads((backup / "backup.json").read_text())
    del content["files"][min(name for name in content["files"] if name.startswith("models"))]
    (backup / "backup.json").write_text(json.dumps(content))


DAMAGE = {
    "no manifest": lambda backup: (backup / "backup.json").unlink(),
    "half a manifest": lambda backup: halve_file(backup / "backup.json"),
    "an entry dropped": drop_manifest_entry,
    "no scans": lambda backup: shutil.rmtree(backup / "scans"),
    "no models": lambda backup: shutil.rmtree(backup / "models"),
    "a changed result": lambda backup: flip_last_byte(find_first(backup, "results/*/*")),
    "half a database": lambda backup: halve_file(backup / SQLITE_PATH),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_restore_refuses_damaged_backup_and_writes_nothing(sqlite_store, tmp_path, damage):
    install_model(sqlite_store.settings.data_dir / "models")
    backups.create_backup(sqlite_store.settings, backup := tmp_path / "backup")
    DAMAGE[damage](backup)
    assert_restore_refused(backup, tmp_path)


def find_contoured_file(backup, source, pattern):
    with closing(sqlite3.connect(backup / SQLITE_PATH)) as database:
        query = "SELECT id FROM jobs WHERE status = 'contoured' AND source = ?"
        (job_id,) = database.execute(query, [source]).fetchone()
    return find_first(backup, pattern.format(job_id))


DAMAGE_WITHOUT_MANIFEST = {
    "no results": lambda backup: shutil.rmtree(backup / "results"),
    "half a result": lambda backup: halve_file(find_first(backup, "results/*/rtstruct-*")),
    "no approved contour": lambda backup: find_first(backup, "results/*/approved.dcm").unlink(),
    "a missing slice": lambda backup: find_contoured_file(backup, "c-store", "scans/{}/*").unlink(),
    "a changed slice": lambda backup: flip_last_byte(
        find_contoured_file(backup, "c-store", "scans/{}/*")
    ),
    "half an upload": lambda backup: halve_file(find_contoured_file(backup, "http", "scans/{}/*")),
    "half a database": lambda backup: halve_file(backup / SQLITE_PATH),
    "an empty database": lambda backup: (backup / SQLITE_PATH).write_bytes(b""),
}


@pytest.mark.parametrize("damage", DAMAGE_WITHOUT_MANIFEST)
def test_restore_refuses_damaged_backup_of_0_3_0(tmp_path, damage):
    shutil.unpack_archive(ROOT / "tests/stored/data-0002.zip", backup := tmp_path / "backup")
    DAMAGE_WITHOUT_MANIFEST[damage](backup)
    assert_restore_refused(backup, tmp_path)


def test_restore_does_not_overwrite_different_model(sqlite_store, tmp_path):
    for directory in (sqlite_store.settings.data_dir, tmp_path / "restored"):
        install_model(directory / "models")
    backups.create_backup(sqlite_store.settings, tmp_path / "backup")
    flip_last_byte(weights := tmp_path / "restored/models" / MODEL / "model.onnx")
    settings = StoreSettings(data_dir=tmp_path / "restored")
    with raises_code("model_conflict", UnusableInput):
        backups.restore_backup(tmp_path / "backup", settings)
    weights.unlink()
    assert backups.restore_backup(tmp_path / "backup", settings) == 1


def test_backup_erases_only_abandoned_staging_directories(sqlite_store, tmp_path):
    parent = tmp_path / "backups"
    for name in (f"oncontour-backup-{'a' * 32}.partial", f".{'b' * 32}.partial"):
        shutil.copytree(sqlite_store.settings.data_dir, parent / name)
    (model_staging := parent / f".{'c' * 32}.partial").mkdir()
    with staging.stage_backup(parent / "running") as running:
        backups.create_backup(sqlite_store.settings, parent / "monday")
        assert running.is_dir()
    assert {path.name for path in parent.iterdir()} == {"monday", "running", model_staging.name}


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_next_backup_erases_files_of_interrupted_backup(sqlite_store, tmp_path, stop_signal):
    scan, parent = find_first(sqlite_store.scans_directory, "*"), tmp_path / "backups"
    for index in range(3000):
        (scan / f"{index}.dcm").touch()
    command = [*ONCONTOUR_COMMAND, "backup", parent / "monday", "--data-dir", scan.parents[1]]
    with subprocess.Popen(command) as process:
        wait_until(lambda: any(parent.glob("*/scans/*/*.dcm")), interval_seconds=0.002)
        process.send_signal(stop_signal)
    assert process.returncode != 0
    assert any(parent.iterdir()) == (stop_signal == signal.SIGKILL)
    retention.erase_images(sqlite_store, scan.name)
    backups.create_backup(sqlite_store.settings, parent / "tuesday")
    assert [path.name for path in parent.iterdir()] == ["tuesday"]


def test_commands_copy_models_from_external_models_dir(sqlite_store, tmp_path, monkeypatch):
    monkeypatch.delenv("ONCONTOUR_MODELS_DIR")
    install_model(tmp_path / "models")
    site_record.write_record(sqlite_store.settings, tmp_path / "models")
    for command, data_dir, expected_output in (
        ("backup", "site", "backed up: 1"),
        ("restore", "new", "restored: 1"),
    ):
        result = run_program(
            ONCONTOUR_COMMAND, command, tmp_path / "monday", "--data-dir", tmp_path / data_dir
        )
        assert expected_output in result.stdout
    assert read_files(tmp_path / "new/results") == read_files(tmp_path / "site/results") != {}
    assert read_files(tmp_path / "new/models") == read_files(tmp_path / "models")
