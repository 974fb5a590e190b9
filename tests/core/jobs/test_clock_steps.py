"""Delivery retries and worker heartbeats, when the system clock is stepped."""

import time

import pytest

from oncontour_core.jobs import deliveries, workers
from tests.support.jobs import finish_job, submit_job


@pytest.fixture
def step_clock(monkeypatch):
    read_time = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: read_time() + seconds)


def test_retry_is_due_within_max_retry_seconds_after_clock_step(store, step_clock):
    finish_job(store, submit_job(store, ["TPS"]))
    (due,) = deliveries.list_due_deliveries(store)
    assert deliveries.begin_attempt(store, due, retry_after_seconds=600)
    for seconds, expected_count in ((0, 0), (-600, 0), (-3600, 1), (-4e7, 1), (3600, 1)):
        step_clock(seconds)
        assert (
            len(deliveries.list_due_deliveries(store, max_retry_seconds=1800)) == expected_count
        ), seconds


def test_heartbeat_is_valid_within_one_lease_of_the_clock(store, step_clock):
    workers.record_heartbeat(store, "worker", "cpu", ttl_seconds=600)
    for seconds, expected_count in ((0, 1), (-300, 1), (300, 1), (3600, 0), (-3600, 0)):
        step_clock(seconds)
        assert len(workers.list_live_workers(store)) == expected_count, seconds
    workers.record_heartbeat(store, "worker", "cpu", ttl_seconds=600)
    assert len(workers.list_live_workers(store)) == 1
