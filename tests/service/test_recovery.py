"""The visible effects of crashes. `tests/faults` checks that no fault loses a scan."""

import contextlib
import time

import psutil
import pytest

from tests.support import scans
from tests.support.backends import NEEDS_DISTRIBUTED_BACKENDS, create_database
from tests.support.environment import run_program, stop_process, wait_until
from tests.support.service import (
    FINISHED_STATUSES,
    PlanningSystem,
    Service,
    get_roi_names,
    make_route,
)


@pytest.fixture(scope="module")
def tps():
    return PlanningSystem()


@pytest.fixture(scope="module")
def service(tmp_path_factory, new_database, tps):
    with Service(
        tmp_path_factory.mktemp("recovery"),
        new_database(),
        routes=[make_route(port=tps.port)],
        worker={"lease_seconds": 3, "max_attempts": 2},
        dicom={"quiet_seconds": 2, "max_retry_seconds": 0.5},
        max_queued_jobs=2,
    ) as running:
        yield running


def kill_process(process):
    process.kill()
    process.wait()


@contextlib.contextmanager
def freeze_inference(service):
    (process,) = service.list_inference_processes()
    process.suspend()
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def test_series_is_assembled_across_restarts_and_delivery_error_is_reported(service, tps):
    slices = scans.make_thorax_slices()
    association = service.associate()
    assert {association.send_c_store(dataset).Status for dataset in slices[:30]} == {0}
    kill_process(service.gateway)  # in the middle of an association
    association.abort()
    service.start_gateway()
    service.send_c_store(slices[30:])
    kill_process(service.gateway)  # within the idle timeout
    service.start_gateway()
    job = service.wait_for_series_job(slices)
    assert (job["status"], job["scan"]["shape_zyx"][0]) == ("contoured", len(slices))

    error = wait_until(lambda: service.get_job(job["id"])["deliveries"][0]["error"])
    assert error == f"No DICOM node answered at 127.0.0.1:{tps.port}."
    with tps.run_scp():
        assert get_roi_names(tps.wait_for_rtstructs(slices)[0][0]) == ["GTVp^AI"]
    assert len(service.list_series_jobs(slices)) == 1


def test_slow_job_keeps_lease_and_full_queue_returns_retry_after(service):
    with freeze_inference(service):
        job_ids = [service.submit_scan({"a": b"x"}) for _ in range(2)]
        response = service.http.post("/segment", content=b"x")
        time.sleep(4)
        assert service.get_job(job_ids[0])["status"] == "running"
    assert (response.status_code, response.headers["retry-after"]) == (503, "30")
    assert [service.wait_for_job(job_id)["attempts"] for job_id in job_ids] == [1, 1]


def test_repeatedly_crashing_job_fails_with_error_rtstruct(service, tps):
    slices = scans.make_thorax_slices()
    service.send_c_store(slices)
    (job,) = wait_until(lambda: service.list_series_jobs(slices))

    def crash_inference():
        status = service.get_job(job["id"])["status"]
        for process in service.list_inference_processes() if status == "running" else ():
            process.kill()
        return status in FINISHED_STATUSES

    wait_until(crash_inference)
    job = service.get_job(job["id"])
    assert (job["status"], job["code"], job["attempts"]) == ("failed", "inference_crashed", 2)
    with tps.run_scp():
        assert get_roi_names(tps.wait_for_rtstructs(slices)[0][0]) == ["AI_FAILED"]
        service.send_c_store(slices)  # the same images, but a failure is never simply repeated
        assert get_roi_names(tps.wait_for_rtstructs(slices, 2)[1][0]) == ["GTVp^AI"]


@NEEDS_DISTRIBUTED_BACKENDS
def test_worker_recovers_after_redis_freezes_or_refuses_writes(tmp_path, postgres_port):
    with Service(
        tmp_path, create_database(postgres_port, "refusing"), worker={"lease_seconds": 3}
    ) as service:
        with freeze_inference(service):
            job_id = service.submit_scan({"a": b"x"})
            wait_until(lambda: service.get_job(job_id)["status"] == "running")
            (redis := psutil.Process(service.redis.pid)).suspend()
        service.wait_for_job(job_id)
        time.sleep(4)  # longer than the worker waits for Redis, as it acknowledges the message
        redis.resume()
        service.wait_for_job(service.submit_scan({"a": b"x"}))

        setting = ["-p", service.redis_port, "config", "set", "min-replicas-to-write"]
        run_program("redis-cli", *setting, 1)
        wait_until(lambda: "ResponseError" in service.log.read_text())
        run_program("redis-cli", *setting, 0)
        assert service.wait_for_job(service.submit_scan({"a": b"x"}))["status"] == "refused"


def test_sigterm_lets_current_job_finish(service):
    wait_until(
        lambda: (
            service.get_metric('jobs{status="running"}')
            + service.get_metric('jobs{status="queued"}')
            == 0
        )
    )
    job_id = service.submit_scan(scans.make_thorax_slices())
    wait_until(lambda: service.get_job(job_id)["status"] != "queued")
    stop_process(service.worker)
    assert service.worker.returncode == 0
    if not service.distributed:
        service.start_gateway()
    job = service.get_job(job_id)
    assert (job["status"], job["attempts"]) == ("contoured", 1)
