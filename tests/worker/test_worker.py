"""A worker whose result cannot be stored for a while."""

import errno
import os
import threading

import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from oncontour_core.jobs.store import Store
from oncontour_worker.settings import WorkerSettings
from oncontour_worker.tasks.worker import Worker
from tests.support.environment import wait_until
from tests.support.jobs import get_job, submit_job


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    heartbeat_file = tmp_path_factory.mktemp("liveness") / "alive"
    supervision = {"lease_seconds": 0.04, "timeout_seconds": 60, "alive_file": heartbeat_file}
    settings = WorkerSettings(data_dir=tmp_path_factory.mktemp("data"), worker=supervision)
    with Store.open(settings) as opened:
        yield opened


@pytest.fixture(scope="module")
def worker(store):
    with (worker := Worker(store, store.settings, [])).start_supervision():
        yield worker


def run_job_with_errors(errors, store, worker):
    def raise_next_error(_connection, _cursor, statement, *_):
        if "ended_at=" in statement and errors:
            raise errors.pop()

    job_id = submit_job(store, rejection_code="transfer_interrupted", rejection_reason="Resend.")
    event.listen(store.engine, "before_cursor_execute", raise_next_error)
    worker.run_job(job_id)
    event.remove(store.engine, "before_cursor_execute", raise_next_error)
    return get_job(store, job_id)


def make_outage_errors():
    disk_full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return [disk_full, OperationalError(None, None, ConnectionError())] * 3


def test_heartbeat_file_is_touched_while_database_hangs(store, worker):
    blocked, released = threading.Event(), threading.Event()

    def block_statement(*_):
        blocked.set()
        released.wait()

    heartbeat_file = store.settings.worker.heartbeat_file
    event.listen(store.engine, "before_cursor_execute", block_statement)
    try:
        wait_until(blocked.is_set)
        heartbeat_file.unlink(missing_ok=True)
        assert wait_until(heartbeat_file.exists)
    finally:
        released.set()


def test_storage_outage_costs_no_attempt_and_does_not_block_shutdown(store, worker):
    job = run_job_with_errors(make_outage_errors(), store, worker)
    assert (job.status, job.code, job.attempts) == ("refused", "transfer_interrupted", 1)
    worker.cancel_retries()
    assert run_job_with_errors(make_outage_errors(), store, worker).status == "running"
