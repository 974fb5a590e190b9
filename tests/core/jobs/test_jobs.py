"""Job state transitions and deliveries, on SQLite and on PostgreSQL."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import update

from oncontour_core.jobs import deliveries, retention, tables, transitions
from oncontour_core.jobs.data_directory import create_directory
from oncontour_core.jobs.leases import LeaseMonitor
from oncontour_core.report import Report, Status
from tests.support.jobs import CONTOURED_REPORT, finish_job, get_job, submit_job


def test_only_one_concurrent_claim_succeeds(store):
    job_id = submit_job(store)
    with ThreadPoolExecutor(8) as pool:
        claims = pool.map(
            lambda _: transitions.claim_job(store, job_id, lease_seconds=60), range(8)
        )
    assert sum(map(bool, claims)) == 1


class Sweeper:
    """A `LeaseMonitor` on a monotonic clock that the test advances."""

    def __init__(self, store):
        self.now = 0
        self.monitor = LeaseMonitor(store, timeout_seconds=60, clock=lambda: self.now)

    def sweep_after(self, seconds):
        early_ids = self.monitor.requeue_stale_jobs()
        self.now += seconds
        return early_ids + self.monitor.requeue_stale_jobs()


def test_stale_attempt_cannot_publish(store):
    job_id, sweeper = submit_job(store, ["TPS"]), Sweeper(store)
    stale = transitions.claim_job(store, job_id, lease_seconds=10)
    assert sweeper.sweep_after(11) == [job_id]
    assert sweeper.sweep_after(11) == []
    current = transitions.claim_job(store, job_id, lease_seconds=60)
    assert not transitions.publish_result(
        store, stale, Report(status=Status.NOTHING_FOUND), b"late"
    )
    assert transitions.publish_result(store, current, CONTOURED_REPORT, b"current")
    assert transitions.claim_job(store, job_id, lease_seconds=60) is None
    assert [path.read_bytes() for path in store.get_results_directory(job_id).iterdir()] == [
        b"current"
    ]
    assert get_job(store, job_id).status == "contoured"


def test_queued_job_is_requeued_after_timeout_or_release(store):
    job_id, sweeper = submit_job(store), Sweeper(store)
    assert sweeper.sweep_after(59) == []
    assert sweeper.sweep_after(2) == [job_id]
    transitions.release_job(store, transitions.claim_job(store, job_id, lease_seconds=60))
    assert sweeper.sweep_after(0) == [job_id]


def test_publish_succeeds_after_lease_expiry_and_is_idempotent(store):
    claimed = transitions.claim_job(store, submit_job(store, ["TPS"]), lease_seconds=10)
    assert Sweeper(store).sweep_after(11) == [claimed.id]
    assert transitions.publish_result(store, claimed, CONTOURED_REPORT, b"file")
    finished = get_job(store, claimed.id)
    assert transitions.publish_result(store, claimed, CONTOURED_REPORT, b"file")
    assert (get_job(store, claimed.id), finished.deliveries[0].status) == (finished, "pending")
    assert store.get_rtstruct_path(claimed.id, 1).read_bytes() == b"file"


def test_publish_removes_file_of_interrupted_attempt(store):
    job_id = transitions.claim_job(store, submit_job(store), lease_seconds=10).id
    create_directory(store.get_results_directory(job_id))
    store.get_rtstruct_path(job_id, 1).write_bytes(b"never published")
    Sweeper(store).sweep_after(11)
    finish_job(store, job_id)
    assert [path.read_bytes() for path in store.get_results_directory(job_id).iterdir()] == [
        b"file"
    ]


@pytest.mark.parametrize("step_seconds", [0, -3600, 400 * 86400])
def test_renewed_lease_survives_clock_steps(store, monkeypatch, step_seconds):
    claimed, sweeper = (
        transitions.claim_job(store, submit_job(store), lease_seconds=100),
        Sweeper(store),
    )
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + step_seconds)
    for _ in range(2):
        assert sweeper.sweep_after(99) == []
        assert transitions.claim_job(store, claimed.id, lease_seconds=100) is None
        transitions.renew_lease(store, claimed, lease_seconds=100)
    assert sweeper.sweep_after(101) == [claimed.id]


def test_delivery_is_due_after_its_job_and_begins_once(store):
    job_id = submit_job(store, ["A", "B"])
    assert deliveries.list_due_deliveries(store) == []
    finish_job(store, job_id)
    first, second = sorted(deliveries.list_due_deliveries(store), key=lambda due: due.ae_title)
    assert deliveries.begin_attempt(store, first, retry_after_seconds=60)
    assert not deliveries.begin_attempt(store, first, retry_after_seconds=60)
    assert deliveries.list_due_deliveries(store) == [second]


def test_failing_delivery_does_not_starve_later_ones(store):
    _, later = (finish_job(store, submit_job(store, ["TPS"])) for _ in range(2))
    assert deliveries.begin_attempt(
        store, deliveries.list_due_deliveries(store)[0], retry_after_seconds=-1
    )
    assert [due.job_id for due in deliveries.list_due_deliveries(store)] == [later]


def test_superseded_result_is_not_delivered(store):
    finished, running = submit_job(store, ["TPS"]), submit_job(store, ["TPS"])
    finish_job(store, finished)
    for earlier in (finished, running):
        submit_job(store, supersedes=earlier)
    finish_job(store, running)
    assert deliveries.list_due_deliveries(store) == []
    assert get_job(store, running).deliveries[0].status == "superseded"


def test_expired_images_are_erased_and_results_kept(store):
    old, recent, queued = (submit_job(store, ["TPS"]) for _ in range(3))
    for job_id, days in ((old, 14.1), (recent, 13.9)):
        finish_job(store, job_id)
        with store.engine.begin() as connection:
            statement = update(tables.jobs).where(tables.jobs.c.id == job_id)
            connection.execute(statement.values(ended_at=time.time() - days * 86400))
    today = time.strftime("%Y-%m-%d", time.gmtime())
    for day in ("2001-01-01", today):
        create_directory(store.ignored_objects_directory / day)
    retention.erase_expired_data(store)
    assert [store.get_scan_directory(job_id).exists() for job_id in (old, recent, queued)] == [
        False,
        True,
        True,
    ]
    assert not get_job(store, old).has_images
    assert store.get_rtstruct_path(old, 1).read_bytes() == b"file"
    assert deliveries.list_due_deliveries(store)[0].job_id == old
    assert [path.name for path in store.ignored_objects_directory.iterdir()] == [today]


def test_orphaned_scans_are_erased_after_retention(store):
    old, recent, queued = (
        create_directory(store.get_scan_directory("old")),
        create_directory(store.get_scan_directory("recent")),
        store.get_scan_directory(submit_job(store)),
    )
    for directory in (old, queued):
        os.utime(directory, (0, 0))
    retention.erase_orphaned_scans(store)
    assert set(store.scans_directory.iterdir()) == {recent, queued}
