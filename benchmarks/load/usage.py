"""What the service's processes use."""

import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tests.support.service import Service

SENDER_COUNT = 20


def list_processes(service: Service) -> dict[str, psutil.Process]:
    processes = {"gateway": psutil.Process(service.gateway.pid)}
    if service.distributed:
        processes["worker"] = psutil.Process(service.worker.pid)
    (processes["inference"],) = service.list_inference_processes()
    return processes


def measure_cost(service: Service, action: Callable[[], object]) -> tuple[float, dict[str, float]]:
    """Run `action`. Return its wall time, and the CPU seconds of each service process."""

    def read_cpu_seconds() -> dict[str, float]:
        return {
            name: sum(process.cpu_times()[:2]) for name, process in list_processes(service).items()
        }

    before, started = read_cpu_seconds(), time.perf_counter()
    action()
    seconds = time.perf_counter() - started
    return seconds, {name: after - before[name] for name, after in read_cpu_seconds().items()}


def get_peak_megabytes(service: Service) -> float:
    """Return the gateway's peak resident memory."""
    status = Path(f"/proc/{service.gateway.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1e3


def measure_disk_bytes(directory: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in (directory, *directory.rglob("*")))
