"""The default limits on one upload and one object, at their size and one byte past it."""

import time
from pathlib import Path

from benchmarks.load.usage import get_peak_megabytes
from oncontour_core.limits import DEFAULT_LIMITS
from tests.support import scans, wire
from tests.support.service import Service, generate_padded_chunks

MEMORY_LIMIT_BYTES = 250 * 2**20


def upload_at_limit(service: Service, excess_bytes: int) -> int:
    size = DEFAULT_LIMITS.upload_bytes + excess_bytes
    if excess_bytes:
        head = b"POST /segment HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        return service.send_raw_request(head % size)
    asynchronous = {"Prefer": "respond-async"}
    response = service.http.post(
        "/segment", content=generate_padded_chunks(b"", size), headers=asynchronous
    )
    service.http.delete(response.headers["location"]).raise_for_status()
    return response.status_code


def store_at_limit(service: Service, excess_bytes: int) -> int:
    (image,) = scans.ct_slices(scans.make_noise_image(slice_count=2))[:1]
    with wire.RawScu(service.dicom_port) as scu:
        scu.send_c_store(image)
        (unpadded,) = service.data_directory.glob("scans/*/*.dcm")
        free_bytes = DEFAULT_LIMITS.file_bytes - unpadded.stat().st_size
        status = scu.send_c_store(image, padding_bytes=free_bytes + excess_bytes).Status
        for path in service.data_directory.glob("scans/*/*.dcm"):
            path.unlink()
    return status


def run_benchmark(directory: Path) -> None:
    print("| Protocol | Bytes past the limit | Status | Seconds | The gateway's peak, MB |")
    with Service(directory) as service:
        service.limit_memory(MEMORY_LIMIT_BYTES)
        for send, statuses in ((upload_at_limit, (202, 413)), (store_at_limit, (0, 0xA700))):
            for excess_bytes, expected_status in enumerate(statuses):
                started = time.perf_counter()
                assert send(service, excess_bytes) == expected_status
                status = f"{expected_status:04X}" if send is store_at_limit else expected_status
                cells = f"{time.perf_counter() - started:.1f} | {get_peak_megabytes(service):.0f}"
                print(f"| {send.__name__} | {excess_bytes} | {status} | {cells} |")
