"""A training step and its loader, a 2D MR model, and an evaluation, each small and large.

python -m benchmarks.model_work
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydicom import uid

from benchmarks.bundles import write_untrained_bundle
from benchmarks.timing import measure_median_seconds
from oncontour import segment
from oncontour_core.imaging.geometry import Image
from oncontour_core.imaging.phantom.thorax import scan_thorax, scanner_grid
from oncontour_core.imaging.phantom.writing import ct_slices, write_zip
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.training.cache import preprocess_cases
from oncontour_models.training.distributed import DistributedContext
from oncontour_models.training.loop import disable_malloc_trim
from oncontour_models.training.recipe import load_recipe
from oncontour_models.training.sampling.crop_sampler import CropSampler
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.trainer import Trainer
from tests.support import scans
from tests.support.environment import ONCONTOUR_COMMAND, SHARED_DATA, run_program

CPU = torch.device("cpu")
STEP_COUNT = 20


def time_training_step(name: str, data: Path, cache: Path) -> None:
    recipe = load_recipe(name, ["mix.plastic=0"])
    inventory = discover_cases(recipe.make_case_selection(data))
    cases = preprocess_cases(
        inventory, recipe.task, cache, phantom_count=0, on_case=lambda *_: None
    )
    sampler, schedule = CropSampler(cases, recipe, CPU), recipe.schedule
    trainer = Trainer(recipe, sampler, DistributedContext(CPU))

    def draw_batches() -> None:
        for seed in range(STEP_COUNT):
            random_source = RandomSource([seed], CPU)
            sampler.build_input_batch(
                [
                    sampler.draw_crop(schedule.patch_size_zyx, random_source)
                    for _ in range(schedule.batch_size)
                ]
            )

    step_seconds, loader_seconds = measure_median_seconds(
        lambda: [trainer.step(0) for _ in range(STEP_COUNT)], draw_batches, round_count=1
    )
    print(
        f"{name}: a step {step_seconds / STEP_COUNT:.3f} s, "
        f"of which the loader {loader_seconds / step_seconds:.0%}"
    )


def time_mr_scans(directory: Path) -> None:
    """The phantom's values stand in for MR's: only the size matters."""
    for name, slice_counts in (("npc-mr-compact", (30, 200)), ("npc-mr-paper", (30,))):
        bundle = write_untrained_bundle(load_recipe(name), directory / name)
        for count in slice_counts:
            grid = scanner_grid(
                shape_zyx=(count, 512, 512), spacing_zyx_mm=(150 / count, 0.47, 0.47)
            )
            image = Image(np.abs(scan_thorax(grid).voxels + 900), grid)
            files = scans.set_attributes(
                ct_slices(image), SOPClassUID=uid.MRImageStorage, Modality="MR"
            )
            scan = write_zip(files, directory / "mr.zip")
            (seconds,) = measure_median_seconds(partial(segment, scan, model=bundle), round_count=1)
            print(f"{name}: {count} slices of 512×512 in {seconds:.1f} s")


def time_evaluation(data: Path, output_directory: Path, *options: str) -> None:
    started = time.perf_counter()
    run_program(
        ONCONTOUR_COMMAND,
        "evaluate",
        "lung-ct",
        "--data",
        data,
        "--out",
        output_directory,
        *options,
    )
    count = len((output_directory / "scores.csv").read_bytes().splitlines()) - 1
    print(f"evaluate: {count} scans in {time.perf_counter() - started:.1f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        time_mr_scans(directory)
        time_evaluation(SHARED_DATA / "lung-check", directory / "few", "--roi", "GTV-1")
        time_evaluation(SHARED_DATA / "lung-train/slabs", directory / "many")
        disable_malloc_trim()
        time_training_step("lung-ct-compact", SHARED_DATA / "lung-train/slabs", directory / "cache")
        time_training_step("npc-mr-compact", SHARED_DATA / "mr-train", directory / "cache")


if __name__ == "__main__":
    main()
