"""The kind of a lung CT case, its lung distance map, and its lesion for pasting."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from oncontour_core.imaging.geometry import AIR_HU, Grid, Image, Mask, compute_bounding_box
from oncontour_core.imaging.resampling import resample_fraction, resample_image
from oncontour_models.bundles.manifest import Task
from oncontour_models.datasets.entries import LabelledScan
from oncontour_models.inference.preprocessing import make_axial_grid
from oncontour_models.inference.sites.lung import LungSite
from oncontour_models.training.case_writing import write_case_files
from oncontour_models.training.cases import MAX_LUNG_DISTANCE_MM, SOURCE_LESION_VOXEL_MM, CaseKind
from oncontour_models.training.generic_site import SiteAnalysis
from oncontour_models.training.lung.phantoms import generate_thorax_phantom

Values = NDArray[np.float32]

_MIN_CUBE_SIZE_MM = 85
_MAX_CUT_AREA_CM2 = 4  # where the faces of a cube pass through its tumour
_MAX_AERATED_HU = -400
_KIND_VOXEL_MM = 3  # fixed, so that a case has one kind at the spacing of every stage
_MIN_SLAB_TUMOUR_FRACTION = 0.6  # of the slices
_VESSEL_RADIUS_MM = 6
_MIN_SOLID_HU = -350
_MIN_LUNG_AREA_CM2 = 60  # in one slice; less may be gas in the bowel
_UNKNOWN_POSTERIOR_ROW = 1e4


def classify_lung_case(label: Mask) -> CaseKind:
    """Return the kind of a case from the extent of its grid and of its `label`."""
    if not label.voxels.any():
        return CaseKind.NORMAL
    if LungSite().is_lesion_crop(label.grid):
        is_cube = np.ptp(label.grid.compute_corners_mm(), axis=0).min() >= _MIN_CUBE_SIZE_MM
        return CaseKind.CUBE if is_cube else CaseKind.LESION_CROP
    coarse = resample_fraction(label, make_axial_grid(label.grid, (_KIND_VOXEL_MM,) * 3))
    is_slab = coarse.any(axis=(1, 2)).mean() > _MIN_SLAB_TUMOUR_FRACTION
    return CaseKind.SLAB if is_slab else CaseKind.SCAN


def analyse_lung_case(
    case: LabelledScan, kind: CaseKind, image: Image, label: Values, directory: Path
) -> SiteAnalysis:
    """Locate the lungs in `image`, and write the case's lesion to `directory` if it is solid."""
    if kind == CaseKind.LESION_CROP:
        analysis = SiteAnalysis()
    elif kind == CaseKind.CUBE:  # its side is unknown, so all of it counts as one lung
        lungs = (image.voxels < _MAX_AERATED_HU) | (label >= 0.5)
        analysis = SiteAnalysis(
            _compute_lung_distance_mm(lungs, image.grid),
            midline_column=-1e3,
            posterior_lung_row=image.grid.shape_zyx[1] + 10,
        )
    else:
        lungs = LungSite().find_anatomy(image, "CT").lungs.voxels | (label >= 0.5)
        analysis = _locate_lung_regions(_compute_lung_distance_mm(lungs, image.grid), image.grid)
    is_cut = kind == CaseKind.CUBE and _measure_cut_area_cm2(case.label) > _MAX_CUT_AREA_CM2
    if kind == CaseKind.NORMAL or is_cut:
        return analysis
    return replace(analysis, source_lesion_cc=_write_source_lesion(case, directory))


def write_phantom_case(seed: int, task: Task, directory: Path) -> None:
    """Generate a thorax phantom with no lesion, and write it as a case into `directory`."""
    image, distance_mm = generate_thorax_phantom(task.spacing_zyx_mm, seed)
    write_case_files(
        directory,
        task,
        CaseKind.PHANTOM,
        [image],
        [np.zeros_like(distance_mm)],
        _locate_lung_regions(distance_mm, image.grid),
        scan_grid=image.grid,
        tumour_cc=0,
        statistics={},
    )


def _locate_lung_regions(distance_mm: Values, grid: Grid) -> SiteAnalysis:
    spacing, (_, row_count, column_count) = grid.spacing_zyx_mm, grid.shape_zyx
    lungs = distance_mm < -2
    areas_cm2 = lungs.sum(axis=(1, 2), keepdims=True) * spacing[1:].prod() / 100
    if areas_cm2.max() <= _MIN_LUNG_AREA_CM2:
        return SiteAnalysis(distance_mm, {}, column_count / 2, _UNKNOWN_POSTERIOR_ROW)
    # In the recesses beside the diaphragm a lesion would look like liver.
    is_upper = np.arange(len(lungs))[:, None, None] > areas_cm2.argmax()
    _, rows, columns = compute_bounding_box(lungs)
    midline = (columns.start + columns.stop) / 2
    y, x = np.ogrid[:row_count, :column_count]
    depth = (y - rows.start) / (rows.stop - rows.start)
    is_central = (np.abs(x - midline) * spacing[2] < 65) & (depth > 0.3) & (depth < 0.75)
    is_hilar_level = areas_cm2 > np.where(is_upper, 0.5, 2.5) * _MIN_LUNG_AREA_CM2
    return SiteAnalysis(
        distance_mm,
        {
            "lung": lungs & (is_upper | (areas_cm2 > _MIN_LUNG_AREA_CM2)),
            "hilum": is_central & is_hilar_level & (distance_mm > -14) & (distance_mm < 2),
        },
        midline,
        rows.stop,
    )


def _measure_cut_area_cm2(label: Mask) -> float:
    spacing = label.grid.spacing_zyx_mm
    counts = [label.voxels.take([0, -1], axis).sum() for axis in range(3)]
    return float(counts @ (spacing.prod() / spacing) / 100)


def _compute_lung_distance_mm(lungs: NDArray[np.bool_], grid: Grid) -> Values:
    """The signed distance from the lungs' outline, negative inside."""
    if not lungs.any() or lungs.all():
        return np.full(lungs.shape, MAX_LUNG_DISTANCE_MM, np.float32)

    def measure_distance(voxels: NDArray[np.bool_]) -> Values:
        distances = ndimage.distance_transform_edt(~voxels, sampling=grid.spacing_zyx_mm)
        return np.asarray(distances, np.float32)

    # A closing includes the vessels: dilate the lungs, then measure from the dilated outline.
    outside = measure_distance(lungs) - _VESSEL_RADIUS_MM
    if (outside <= 0).all():
        return outside
    return np.where(outside > 0, outside, -measure_distance(outside > 0)) + _VESSEL_RADIUS_MM


def _write_source_lesion(case: LabelledScan, directory: Path) -> float:
    """Write the largest lesion on a fine isotropic grid if it is solid. Return its cc, or 0."""
    box = compute_bounding_box(case.label.voxels, margin=(1, 6, 6))
    scan, label = case.scan.crop(box), case.label.crop(box)
    components, _ = ndimage.label(label.voxels, np.ones((3, 3, 3)))
    largest = Mask(components == np.bincount(components[label.voxels]).argmax(), label.grid)
    if np.median(scan.voxels[largest.voxels]) < _MIN_SOLID_HU:
        return 0
    grid = make_axial_grid(
        scan.grid.crop(compute_bounding_box(largest.voxels, margin=(1, 6, 6))),
        (SOURCE_LESION_VOXEL_MM,) * 3,
    )
    layers = [
        resample_image(scan, grid, fill_value=AIR_HU).voxels - AIR_HU,
        resample_fraction(largest, grid),
    ]
    np.save(directory / "source_lesion.npy", np.array(layers, np.float16))
    return largest.volume_cc
