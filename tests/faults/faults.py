"""Faults and injection points. Each fault is a context manager that recovers on exit."""

import errno
import itertools
import os
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psutil

from tests.faults.site import DISK_BYTES
from tests.support.environment import run_program, wait_until

_freeze_counts = Counter()


def _list_process_tree(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def _list_inference_processes(site):
    processes = []
    for parent in site.workers or [site.service.gateway]:
        for child in psutil.Process(parent.pid).children():
            with suppress(psutil.NoSuchProcess):
                processes += [child] * ("spawn_main" in " ".join(child.cmdline()))
    return processes


def _apply_to_processes(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def _freeze_processes(processes):
    """Suspend `processes`. Contexts may overlap, and a process resumes when the last one exits."""
    _freeze_counts.update(processes)
    _apply_to_processes(processes, psutil.Process.suspend)
    try:
        yield
    finally:
        _freeze_counts.subtract(processes)
        _apply_to_processes(
            [process for process in processes if not _freeze_counts[process]], psutil.Process.resume
        )


@contextmanager
def _kill_process(process, restart, *, with_children=False):
    processes = _list_process_tree(process)[: None if with_children else 1]
    _apply_to_processes(processes, psutil.Process.kill)
    process.wait()
    wait_until(lambda: all(map(_has_ended, processes)))
    yield
    restart()


@contextmanager
def _kill_inference(site):
    _apply_to_processes(_list_inference_processes(site), psutil.Process.kill)
    yield


@contextmanager
def _freeze_inference(site):
    """Suspend inference until a worker has timed out, or no job is running."""
    with _freeze_processes(processes := _list_inference_processes(site)):
        yield
        wait_until(
            lambda: any(map(_has_ended, processes)) or not site.list_jobs(status="running"),
            interval_seconds=0.3,
        )


def _kill_worker(site):
    return _kill_process(
        site.workers.pop(0), lambda: site.workers.append(site.service.spawn_process("worker"))
    )


@contextmanager
def _empty_redis(site):
    assert (
        run_program("redis-cli", "-p", site.service.redis_port, "flushall").stdout.strip() == "OK"
    )
    yield


@contextmanager
def _fill_disk(site):
    """Fill the disk completely, beyond `min_free_gib`."""
    disk_stats = os.statvfs(site.disk)
    assert site.disk.is_mount() and disk_stats.f_blocks * disk_stats.f_frsize == DISK_BYTES
    with (filler_path := site.disk / "filler").open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(2**20))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    yield
    filler_path.unlink()


COMMON_FAULTS = {
    "kill the gateway": lambda site: _kill_process(
        site.service.gateway, site.service.start_gateway
    ),
    "freeze the gateway": lambda site: _freeze_processes(
        _list_process_tree(site.service.gateway)[:1]
    ),
    "kill inference": _kill_inference,
    "freeze inference": _freeze_inference,
    "fill the disk": _fill_disk,
}
DESTINATION_FAULTS = {
    "kill the destination": lambda site: _kill_process(site.destination, site.start_destination),
    "freeze the destination": lambda site: _freeze_processes(_list_process_tree(site.destination)),
}
DISTRIBUTED_FAULTS = {
    "kill a worker": _kill_worker,
    "freeze a worker": lambda site: _freeze_processes(_list_process_tree(site.workers[0])[:1]),
    "kill Redis": lambda site: _kill_process(site.service.redis, site.service.start_redis),
    "freeze Redis": lambda site: _freeze_processes(_list_process_tree(site.service.redis)),
    "empty Redis": _empty_redis,
    "kill PostgreSQL": lambda site: _kill_process(
        site.postgres.process, site.postgres.start, with_children=True
    ),
    "freeze PostgreSQL": lambda site: _freeze_processes(_list_process_tree(site.postgres.process)),
}
FAULTS = COMMON_FAULTS | DESTINATION_FAULTS | DISTRIBUTED_FAULTS

# Each before those that it needs. Two faults begin in this order, and end in the reverse one.
COMPONENTS = ("inference", "worker", "gateway", "destination", "Redis", "PostgreSQL", "disk")


def get_component_index(fault):
    return COMPONENTS.index(fault.split()[-1])


@contextmanager
def _wait_during_transfer(_site, rng):
    time.sleep(rng.uniform(0.05, 0.7))
    yield


@contextmanager
def _pause_at_stage(processes, is_busy, site, _rng):
    """A tiny scan passes each step in milliseconds, so it is held there until the fault begins."""
    attempts = itertools.count()
    with ExitStack() as pause:

        def is_paused_at_stage():
            pause.close()  # a process that is only starting must make progress
            time.sleep(0.3 * next(attempts))
            pause.enter_context(_freeze_processes(processes(site)))
            return any(time.sleep(0.15) or is_busy(site) for _ in range(8)) or _is_idle(site)

        wait_until(is_paused_at_stage)
        yield


def _is_idle(site):
    """Return whether every scan finished before the pause began."""
    return all(sender.done() for sender in site.senders) and site.is_idle()


INJECTION_POINTS = {
    "arriving": _wait_during_transfer,
    "contouring": partial(
        _pause_at_stage, _list_inference_processes, lambda site: site.list_jobs(status="running")
    ),
    "delivering": partial(
        _pause_at_stage,
        lambda site: _list_process_tree(site.destination),
        lambda site: any(
            job["deliveries"][0]["attempts"] for job in site.list_jobs(delivery="pending")
        ),
    ),
}
