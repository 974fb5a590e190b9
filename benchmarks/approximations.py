"""The accuracy of the default settings, against f32 with full-size patches over the whole scan.

python -m benchmarks.approximations

On the planning CTs, and on spheres painted into two chests at the positions where an approximation
could lose one.
"""

import statistics
from collections.abc import Iterator

import numpy as np

from oncontour_core.imaging.geometry import Floats, Image, Mask
from oncontour_core.imaging.nifti import read_nifti
from oncontour_models.bundles.catalogue import ModelCatalogue
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.datasets.entries import CaseEntry, LabelledScan, NiftiEntry
from oncontour_models.datasets.selection import CaseSelection
from oncontour_models.evaluation.scores import Score, score_case
from oncontour_models.inference.preprocessing import preprocess_scan
from oncontour_models.inference.runtime import RuntimeSettings
from oncontour_models.inference.segmenter import Segmenter
from oncontour_models.inference.sliding_window import COARSE_PASS_OVERLAP, compute_window_starts
from tests.support.environment import SHARED_DATA

RADII_MM = {"LIDC-IDRI-0476": 9, "LIDC-IDRI-0314": 16}


def find_lesion_positions(scan: Image, segmenter: Segmenter) -> dict[str, Floats]:
    prepared = preprocess_scan(scan, segmenter.task)
    lungs, grid = prepared.anatomy.lungs, prepared.image.grid
    points = lungs.grid.index_to_patient(np.argwhere(lungs.voxels))
    right_lung_points = points[points[:, 0] < points[:, 0].mean() - 35]

    def find_extreme_point(direction: tuple[int, int, int]) -> Floats:
        return right_lung_points[
            np.argsort(right_lung_points @ direction)[-len(right_lung_points) // 200 :]
        ].mean(axis=0)

    def find_median_point(slice_index: float) -> Floats:
        z_mm = grid.index_to_patient([slice_index, 0, 0])[2]
        return np.median(right_lung_points[np.abs(right_lung_points[:, 2] - z_mm) < 3], axis=0)

    depth, search_box = (
        segmenter.task.window_zyx[0],
        grid.compute_enclosing_box(prepared.anatomy.compute_search_extent_mm()),
    )
    starts = compute_window_starts(search_box[0], depth, grid.shape_zyx[0], COARSE_PASS_OVERLAP)
    return {
        "apex": find_extreme_point((0, 0, 1)),
        "base": find_extreme_point((0, 0, -1)) + np.array([0, 0, 15]),
        "side wall": find_extreme_point((-1, 0, 0)),
        "back wall": find_extreme_point((0, 1, 0)),
        "lower border": find_median_point((starts[0] + depth + starts[1]) / 2),
        "upper border": find_median_point((starts[-2] + depth + starts[-1]) / 2),
    }


def generate_synthetic_cases(segmenter: Segmenter) -> Iterator[tuple[CaseEntry, LabelledScan]]:
    for name, radius_mm in RADII_MM.items():
        scan, existing_label = (
            read_nifti(SHARED_DATA / f"lung-train/scans/{kind}/{name}.nii.gz")
            for kind in ("images", "labels")
        )
        points = np.array([scan.grid.compute_slice_points_mm(z) for z in range(len(scan.voxels))])
        noise = np.random.default_rng(0).normal(35, 15, scan.voxels.shape)
        for position_name, centre in find_lesion_positions(scan, segmenter).items():
            depth_mm = radius_mm - np.linalg.norm(points - centre, axis=-1)
            lesion_fraction = np.clip(depth_mm / 2 + 0.5, 0, 1) * (scan.voxels < 0)
            image = Image(
                (scan.voxels + lesion_fraction * (noise - scan.voxels)).astype(np.float32),
                scan.grid,
            )
            case = LabelledScan(
                (image,),
                (Mask(lesion_fraction > 0.3, scan.grid),),
                Mask(existing_label.voxels > 0, scan.grid),
            )
            yield NiftiEntry(f"{name}, {position_name}", name, (), (), None), case


def load_planning_cts() -> Iterator[tuple[CaseEntry, LabelledScan]]:
    for entry in discover_cases(
        CaseSelection(SHARED_DATA / "lung-check", "CT", ("GTV-1",), ("GTV*",))
    ).entries:
        yield entry, entry.load_case()


def segment_and_score(entry: CaseEntry, case: LabelledScan, segmenter: Segmenter) -> Score:
    return score_case(entry, case, segmenter.segment_scan(case.scan).lesions, 0)


def main() -> None:
    bundle = ModelCatalogue().find_bundle("lung-ct")
    fast = Segmenter.load(bundle, RuntimeSettings())
    exact = Segmenter.load(bundle, RuntimeSettings(precision="f32", windows="all"))
    for title, cases in (
        ("Painted", generate_synthetic_cases(fast)),
        ("Planning CTs", load_planning_cts()),
    ):
        pairs = []
        for entry, case in cases:
            pairs.append([segment_and_score(entry, case, segmenter) for segmenter in (fast, exact)])
            print(f"  {entry.name}: {pairs[-1][0].dice:.3f} against {pairs[-1][1].dice:.3f}")
        fast_dice, exact_dice = (
            statistics.fmean(pair[side].dice for pair in pairs) for side in (0, 1)
        )
        lost_count = sum(
            max(fast_score.missed_lesions - exact_score.missed_lesions, 0)
            for fast_score, exact_score in pairs
        )
        print(
            f"{title}: mean Dice {fast_dice:.3f} against {exact_dice:.3f}, "
            f"{lost_count} lesions lost"
        )


if __name__ == "__main__":
    main()
