"""Deletion, and retention with stray files and a clock that steps."""

import os
import random
import time

import pytest
from sqlalchemy import select, update

from oncontour_core.errors import IncompleteErasureError
from oncontour_core.imaging.phantom.writing import encode_file
from oncontour_core.imaging.prompts import parse_near
from oncontour_core.jobs import audit, ignored_objects, queries, retention, retention_clock, tables
from oncontour_core.jobs.data_directory import create_directory
from oncontour_core.jobs.retention_clock import DAY_SECONDS
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store
from tests.support import scans
from tests.support.jobs import finish_job, get_job, submit_job
from tests.support.patients import generate_patients

SLICE = next(generate_patients(random.Random(0))).slices[0]


@pytest.fixture
def sqlite_store(tmp_path):
    with Store.open(StoreSettings(data_dir=tmp_path / "data")) as store:
        yield store


class Clock:
    """Replaces `time.time`, as an operator or a time server sets the system clock."""

    def __init__(self, store, monkeypatch):
        self._store, self._now = store, time.time()
        monkeypatch.setattr(time, "time", lambda: self._now)

    def step(self, days):
        self._now += days * DAY_SECONDS
        retention.erase_expired_data(self._store)

    def run(self, days):
        for _ in range(days):
            self.step(1)


def update_job(store, job_id, **values):
    with store.engine.begin() as connection:
        connection.execute(update(tables.jobs).filter_by(id=job_id).values(values))


def submit_for_patient(store, patient_id, patient_name="DOE^JANE"):
    job_id = finish_job(store, submit_job(store))
    update_job(store, job_id, patient_id=patient_id, patient_name=patient_name)
    return job_id


def delete_job(store, job_id):
    retention.delete_job(store, queries.find_row(store, job_id), "test")


def write_object(path, patient_id, patient_name="DOE^JANE"):
    (dataset,) = scans.set_attributes([SLICE], PatientID=patient_id, PatientName=patient_name)
    path.write_bytes(encode_file(dataset))
    return path


def write_ignored_object(store, *patient):
    source = write_object(store.uploads_directory / "object", *patient)
    return source.rename(ignored_objects.prepare_path(store, source, "object.dcm"))


def forbid_removal(monkeypatch, name):
    """Permissions would not stop root."""
    unlink = os.unlink

    def unlink_unless_forbidden(path, **options):
        if os.fspath(path).endswith(name):
            raise PermissionError(name)
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", unlink_unless_forbidden)


def test_delete_erases_only_the_same_patients_objects(store):
    first, second = (submit_for_patient(store, "P1") for _ in range(2))
    day_of_0_3_0 = create_directory(store.ignored_objects_directory / "2026-01-01")
    (day_of_0_3_0 / "._stray.dcm").write_bytes(b"no DICOM")
    own_paths, other_paths = (
        [write_ignored_object(store, name), write_object(day_of_0_3_0 / f"{name}.dcm", name)]
        for name in ("P1", "P11")
    )
    pending_approval, other_pending_approval = (
        write_object(store.pending_approvals_directory / f"1-{name}.dcm", name)
        for name in ("P1", "P11")
    )
    hint = {
        "route": "R",
        "frame_of_reference_uid": "1.9",
        "prompts": parse_near("0,0,0"),
        "received_at": 0,
    }
    with store.engine.begin() as connection:
        connection.execute(
            tables.hints.insert(), [hint | {"patient_id": name} for name in ("P1", "P11")]
        )
    delete_job(store, first)
    assert [path.exists() for path in (*own_paths, pending_approval)] == [False, False, True]
    delete_job(store, second)
    assert not pending_approval.exists()
    assert all(path.exists() for path in (*other_paths, other_pending_approval))
    with store.engine.connect() as connection:
        assert connection.scalars(select(tables.hints.c.patient_id)).all() == ["P11"]


def test_delete_matches_patient_without_id_by_name(sqlite_store):
    own_path, other_path = (
        write_ignored_object(sqlite_store, "", name) for name in ("DOE^JANE", "DOE^JOHN")
    )
    delete_job(sqlite_store, submit_for_patient(sqlite_store, ""))
    assert (own_path.exists(), other_path.exists()) == (False, True)


def test_interrupted_deletion_is_audited_and_finished_later(store, monkeypatch):
    job_id, other_object = submit_for_patient(store, "P1"), write_ignored_object(store, "P1")

    def crash(_path):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(retention, "erase_path", crash)
        delete_job(store, job_id)
    assert queries.find_row(store, job_id) is None
    assert store.get_scan_directory(job_id).exists()
    retention.finish_deletions(store)
    assert not other_object.exists()
    assert not list(store.settings.data_dir.rglob(f"{job_id}*"))
    with store.engine.connect() as connection:
        entries = audit.list_entries(connection, job_id=job_id, before=None, limit=9)
        assert [entry.action for entry in entries] == ["deleted", "sent"]
        assert connection.execute(select(tables.pending_deletions)).all() == []


def test_incomplete_deletion_raises_and_is_retried(sqlite_store, monkeypatch):
    store = sqlite_store
    job_id = finish_job(store, submit_job(store))
    with monkeypatch.context() as patch, pytest.raises(IncompleteErasureError):
        forbid_removal(patch, "slice")
        delete_job(store, job_id)
    assert (store.unerased_paths, store.get_results_directory(job_id).exists()) == (
        {store.get_scan_directory(job_id)},
        False,
    )
    retention.finish_deletions(store)
    assert (store.unerased_paths, store.get_scan_directory(job_id).exists()) == (set(), False)


def test_delete_links_predecessor_and_successor(store):
    first = finish_job(store, submit_job(store))
    second = finish_job(store, submit_job(store, supersedes=first))
    third = finish_job(store, submit_job(store, supersedes=second))
    without_result = finish_job(store, submit_job(store))
    update_job(store, without_result, superseded_by=third)
    delete_job(store, second)
    assert (get_job(store, first).superseded_by, get_job(store, third).supersedes) == (third, first)
    delete_job(store, third)
    assert get_job(store, first).superseded_by is None
    assert get_job(store, without_result).superseded_by == first


def test_stray_and_unerasable_paths_do_not_block_erasure(sqlite_store, monkeypatch):
    store = sqlite_store
    blocked, expired = (finish_job(store, submit_job(store)) for _ in range(2))
    for job_id in (blocked, expired):
        update_job(store, job_id, ended_at=1)
    blocked_day, day = (
        create_directory(store.ignored_objects_directory / f"2020-01-0{index}") for index in (1, 2)
    )
    orphan = create_directory(store.get_scan_directory("orphan"))
    for directory in (
        store.get_scan_directory(blocked),
        blocked_day,
        create_directory(store.uploads_directory / "old"),
    ):
        (directory / ".nfs0001").touch()
    for directory in [path for path in store.settings.data_dir.rglob("*") if path.is_dir()]:
        for name in (".DS_Store", "Thumbs.db"):
            (directory / name).touch()
            os.utime(directory / name, (0, 0))
        (directory / "link").symlink_to("nowhere")
    os.utime(orphan, (0, 0))
    with monkeypatch.context() as patch:
        forbid_removal(patch, ".nfs0001")
        for erase in (
            retention.erase_temporary_files,
            retention.erase_expired_data,
            retention.erase_orphaned_scans,
        ):
            erase(store)
    assert not any(path.exists() for path in (store.get_scan_directory(expired), day, orphan))
    assert not any(get_job(store, job_id).has_images for job_id in (blocked, expired))
    assert [[path.name for path in directory.iterdir()] for directory in store.unerased_paths] == [
        [".nfs0001"]
    ] * 3
    retention.erase_expired_data(store)
    assert (store.unerased_paths, list(store.settings.data_dir.rglob(".nfs*"))) == (set(), [])


@pytest.mark.parametrize(
    "steps_days", [[], [400], [15], [-9000], [400, -400], [-9000, 9000], [30, 30, -7]], ids=str
)
def test_clock_steps_neither_advance_nor_prevent_expiry(sqlite_store, monkeypatch, steps_days):
    store, clock = sqlite_store, Clock(sqlite_store, monkeypatch)
    paths = []
    for days in [0, *steps_days]:
        clock.step(days)
        paths += [
            store.get_scan_directory(finish_job(store, submit_job(store))),
            write_ignored_object(store, "P1"),
        ]
    clock.run(13)
    assert all(path.exists() for path in paths)
    clock.run(16 if steps_days else 2)
    assert not any(path.exists() for path in paths)


def test_clock_step_survives_restart_and_short_gaps_count(store, monkeypatch):
    job_id, clock = finish_job(store, submit_job(store)), Clock(store, monkeypatch)
    clock.step(400)  # the first reading: only the audit trail tells the time before
    with Store.open(store.settings) as restarted:
        skipped_seconds = retention_clock.read_clock(restarted).get_skipped_seconds(DAY_SECONDS)
    assert skipped_seconds == pytest.approx(400 * DAY_SECONDS)
    for _ in range(4):
        clock.step(3)
    assert get_job(store, job_id).has_images
    clock.step(3)
    assert not get_job(store, job_id).has_images


def test_worker_clock_offset_does_not_change_retention(sqlite_store, monkeypatch):
    store, clock = sqlite_store, Clock(sqlite_store, monkeypatch)
    job_id = finish_job(store, submit_job(store))
    update_job(store, job_id, ended_at=time.time() + 400 * DAY_SECONDS)
    clock.run(13)
    assert get_job(store, job_id).has_images
    clock.run(2)
    assert not get_job(store, job_id).has_images
