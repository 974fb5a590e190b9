"""Each input limit, reached and just exceeded, with limited memory and CPU; then a long scan.

python -m benchmarks.input_limits
"""

import math
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.long_scans import make_long_scan
from oncontour_core.imaging.phantom.thorax import scan_thorax, scanner_grid
from oncontour_core.imaging.phantom.writing import ct_slices, write_zip
from oncontour_models.bundles.catalogue import DEFAULT_MODEL, ModelCatalogue
from oncontour_models.inference.input_validation import MAX_PREPROCESSED_VOXELS
from oncontour_models.inference.preprocessing import make_model_grid
from tests.support import large_inputs
from tests.support.environment import ONCONTOUR_COMMAND

MAX_BYTES, MAX_CPU_SECONDS = 8 * 2**30, 120
LIMITS = {
    "50,000 files": large_inputs.write_max_file_count,
    "One file of 4 GiB": large_inputs.write_max_file_size,
    "16 GiB in all": large_inputs.write_max_unpacked_size,
    "Zips 3 deep": large_inputs.write_max_zip_depth,
    "2.2 billion voxels": large_inputs.write_max_voxel_count,
    "A zip's directory of 32 MiB": large_inputs.write_max_zip_directory,
    "A header of 32 MiB": large_inputs.write_max_header,
    "250,000 items": large_inputs.write_max_item_count,
    "64 MiB beside the pixels": large_inputs.write_max_trailing_bytes,
    "A structure set of 512 MiB": large_inputs.write_max_structure_set,
    "Inflated to 16 MiB": large_inputs.write_max_inflated_small,
    "Inflated 100 times": large_inputs.write_max_inflation_ratio,
    "Inflated to 1 GiB": large_inputs.write_max_inflated_large,
}
READ_SCRIPT = """
import pathlib, sys
from oncontour.commands.console import exit_on_error, typer
from oncontour_core.imaging.dicom import pixels, series, sources
from oncontour_core.imaging.structures.reading import find_exported_hint
def read(path: pathlib.Path):
    with exit_on_error(), sources.open_sources(path) as files:
        pixels.read_pixels(selected := series.read_series(files)), find_exported_hint(selected)
typer.run(read)
"""


def run_with_limits(*command: object) -> str:
    def set_limits() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))

    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=set_limits,
    ) as process:
        stderr = process.stderr.read().decode().strip()
        _, status, usage = os.wait4(process.pid, 0)
    exit_code = os.waitstatus_to_exitcode(status)
    outcome = stderr[-200:] if exit_code else "Taken"
    return f"{outcome} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:,.0f}"


def measure_read(path: Path) -> str:
    return run_with_limits(sys.executable, "-c", READ_SCRIPT, path)


def measure_segment(path: Path) -> str:
    return run_with_limits(*ONCONTOUR_COMMAND, "segment", path, "-o", path.with_name("rs.dcm"))


def write_largest_model_input(directory: Path, exceed_limit: bool) -> Path:
    """The phantom, with as much air around it and along it as the model's grid can hold."""
    task, count = ModelCatalogue(directory).find_bundle(DEFAULT_MODEL).manifest.task, 2

    def make_grid(slice_count: int):
        return scanner_grid(shape_zyx=(slice_count, 512, 512), spacing_zyx_mm=(5, 2, 2))

    while (
        math.prod(make_model_grid(make_grid(count + 1), task).shape_zyx) <= MAX_PREPROCESSED_VOXELS
    ):
        count += 1
    return write_zip(
        ct_slices(scan_thorax(make_grid(count + exceed_limit), noise_hu=0)), directory / "scan.zip"
    )


def print_row(title: str, build: Callable[[Path], Path], measure: Callable[[Path], str]) -> None:
    """Build the input in another process, whose memory the measured child does not inherit."""
    with tempfile.TemporaryDirectory() as temporary_directory, ProcessPoolExecutor(1) as pool:
        path = pool.submit(build, Path(temporary_directory)).result()
        print(f"| {title} | {measure(path)} |", flush=True)


def write_long_scan(directory: Path) -> Path:
    return write_zip(make_long_scan(2000), directory / "scan.zip")


def main() -> None:
    print("| Input | Outcome | CPU, s | Peak, MB |")
    cases = [(title, build, measure_read) for title, build in LIMITS.items()]
    for title, build, measure in [
        *cases,
        ("250 million model voxels", write_largest_model_input, measure_segment),
    ]:
        for exceed_limit in (False, True):
            print_row(
                f"{title}, just past" if exceed_limit else title,
                partial(build, exceed_limit=exceed_limit),
                measure,
            )
    print_row("2,000 slices of 512×512", write_long_scan, measure_segment)


if __name__ == "__main__":
    main()
