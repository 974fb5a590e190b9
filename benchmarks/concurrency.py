"""A queue of real scans with `worker.lanes` of 1 and of 2.

python -m benchmarks.concurrency [--scans 12] [--rounds 3] [--gpu onnxruntime|torchscript]
"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from benchmarks.timing import measure_median_seconds
from tests.support.environment import SHARED_DATA, clear_settings_environment, wait_until
from tests.support.service import FINISHED_STATUSES, Service

CONCURRENCY_LEVELS = (1, 2)


def process_scans(service: Service, zips: list[bytes]) -> None:
    headers = {"Prefer": "respond-async"}
    ids = [
        service.http.post("/segment", content=content, headers=headers).json()["id"]
        for content in zips
    ]
    for job_id in ids:
        wait_until(
            lambda job_id=job_id: service.get_job(job_id)["status"] in FINISHED_STATUSES,
            interval_seconds=0.1,
        )
        assert service.get_job(job_id)["status"] == "contoured"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scans", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gpu", metavar="ENGINE")
    options = parser.parse_args()
    clear_settings_environment()
    scan_contents = [
        path.read_bytes() for path in sorted((SHARED_DATA / "lung-check").glob("*.zip"))
    ]
    zips = list(islice(cycle(scan_contents), options.scans))
    runtime = {"engine": options.gpu, "device": "cuda"} if options.gpu else {}
    with ExitStack() as stack:
        services = []
        for concurrency in CONCURRENCY_LEVELS:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            service = Service(directory, worker={"lanes": concurrency}, runtime=runtime)
            services.append(stack.enter_context(service))
        candidates = [partial(process_scans, service, zips) for service in services]
        seconds = measure_median_seconds(*candidates, round_count=options.rounds)
        print("| Lanes | Seconds a scan | Against one lane | Inference processes, GB |")
        for concurrency, service, level_seconds in zip(
            CONCURRENCY_LEVELS, services, seconds, strict=True
        ):
            memory_gb = (
                sum(process.memory_info().rss for process in service.list_inference_processes())
                / 1e9
            )
            print(
                f"| {concurrency} | {level_seconds / len(zips):.2f} | "
                f"{seconds[0] / level_seconds:.2f}× | {memory_gb:.1f} |"
            )


if __name__ == "__main__":
    main()
