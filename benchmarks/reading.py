"""Reading a series, against SimpleITK, and how time and memory grow with its length.

python -m benchmarks.reading
"""

import tempfile
import time
import tracemalloc
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.baseline import read_dicom_directory, unzip_images
from benchmarks.long_scans import make_long_scan
from benchmarks.timing import measure_median_seconds
from oncontour_core.imaging.dicom.pixels import read_pixels
from oncontour_core.imaging.dicom.series import read_series
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.geometry import Mask
from oncontour_core.imaging.phantom.writing import write_zip
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from tests.support.environment import SHARED_DATA
from tests.support.scans import MODEL, load_scan


def read_with_simpleitk(path: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        read_dicom_directory(path if path.is_dir() else unzip_images(path, directory))


def compare_readers(title: str, path: Path, round_count: int) -> None:
    oncontour_seconds, simpleitk_seconds = measure_median_seconds(
        partial(load_scan, path), partial(read_with_simpleitk, path), round_count=round_count
    )
    tracemalloc.start()
    load_scan(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"| {title} | {oncontour_seconds:.2f} | {simpleitk_seconds:.2f} | "
        f"{simpleitk_seconds / oncontour_seconds:.1f}× | {peak / 1e6:.0f} |"
    )


def time_stages(path: Path) -> list[float]:
    """CPU seconds. A virtual machine may take idle memory back, and be slow to give it again."""
    z, y, x = np.ogrid[-12:13, -35:35, -35:35]
    sphere = (z / 12) ** 2 + (y / 33) ** 2 + (x / 30) ** 2 < 1
    with open_sources(path) as sources:
        series = read_series(sources)
        lesion = Mask(sphere, series.grid.crop(np.s_[40:65, 200:270, 200:270]))
        pixels = partial(read_pixels, series)
        return [
            measure_cpu_seconds(partial(read_series, sources)),
            measure_cpu_seconds(partial(encode_rtstruct, series, [Roi("GTV", lesion)], MODEL)),
            measure_cpu_seconds(
                partial(np.ones, series.grid.shape_zyx, np.int16), pause_seconds=10
            ),
            measure_cpu_seconds(pixels, pause_seconds=10),
            min(measure_cpu_seconds(pixels) for _ in range(3)),
        ]


def measure_cpu_seconds(action: Callable[[], object], *, pause_seconds: float = 0) -> float:
    time.sleep(pause_seconds)
    started = time.process_time()
    action()
    return time.process_time() - started


def main() -> None:
    print("| Input | oncontour, s | SimpleITK, s | Ratio | Our peak, MB |")
    growth = []
    for count, round_count in ((150, 7), (1500, 1)):
        with tempfile.TemporaryDirectory() as directory:
            archive = write_zip(make_long_scan(count), Path(directory, "scan.zip"))
            compare_readers(
                f"{count} slices, directory", unzip_images(archive, directory), round_count
            )
            compare_readers(f"{count} slices, deflated zip", archive, round_count)
            write_zip(make_long_scan(count), archive, method=zipfile.ZIP_STORED)
            compare_readers(f"{count} slices, uncompressed zip", archive, round_count)
            seconds = np.median([time_stages(archive) for _ in range(3)], axis=0)
            growth.append(f"| {count} | {' | '.join(f'{s * 1e3 / count:.3f}' for s in seconds)} |")
    compare_readers("111 slices, JPEG-LS in a zip", SHARED_DATA / "lung-check/LUNG1-002.zip", 3)
    print("\nCPU milliseconds a slice, from the uncompressed zip")
    print("| Slices | Headers | RTSTRUCT | Filling idle memory | Pixels into it | Pixels again |")
    print(*growth, sep="\n")


if __name__ == "__main__":
    main()
