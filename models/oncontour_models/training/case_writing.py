"""Writing a labelled scan as the files of a `TrainingCase`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from oncontour_core.imaging.geometry import Grid, Image
from oncontour_core.imaging.resampling import resample_fraction
from oncontour_models.bundles.manifest import Task
from oncontour_models.datasets.entries import LabelledScan
from oncontour_models.inference.preprocessing import preprocess_scan
from oncontour_models.inference.scan_statistics import Statistics
from oncontour_models.training.cases import (
    MAX_LUNG_DISTANCE_MM,
    CaseKind,
    SamplingRegion,
    TrainingCase,
)
from oncontour_models.training.generic_site import SiteAnalysis, TrainingSite

_MAX_SAMPLE_COUNT = 2000  # of each region's voxels
_MIN_BODY_HU = -950
_SOFT_TISSUE_HU = (0, 120)


def write_case(case: LabelledScan, task: Task, site: TrainingSite, directory: Path) -> None:
    """Preprocess `case` for `task`, and write its files into `directory`."""
    preprocessed = preprocess_scan(case.scan, task, additional_scans=case.scans[1:])
    image, kind = preprocessed.image, site.classify_case(case.label)
    labels = [None if mask is None else resample_fraction(mask, image.grid) for mask in case.labels]
    write_case_files(
        directory,
        task,
        kind,
        preprocessed.images,
        labels,
        site.analyse_case(case, kind, image, _join_labels(labels), directory),
        scan_grid=case.scan.grid,
        tumour_cc=case.label.volume_cc,
        statistics=preprocessed.statistics,
    )


def write_case_files(
    directory: Path,
    task: Task,
    kind: CaseKind,
    images: Sequence[Image],
    labels: Sequence[NDArray[np.float32] | None],
    analysis: SiteAnalysis,
    *,
    scan_grid: Grid,
    tumour_cc: float,
    statistics: Statistics,
) -> None:
    """Write preprocessed `images` and `labels`, which share one grid, into `directory`."""
    values, grid, foreground = images[0].voxels, images[0].grid, _join_labels(labels)
    layers = [
        image.voxels - padding for image, padding in zip(images, task.padding_values, strict=True)
    ]
    layers += [np.zeros_like(foreground) if label is None else label for label in labels]
    if (distance_mm := analysis.lung_distance_mm) is not None:
        layers.append(np.minimum(distance_mm, MAX_LUNG_DISTANCE_MM) - MAX_LUNG_DISTANCE_MM)
    np.save(directory / "voxels.npy", np.array(layers, np.float16))

    regions: dict[SamplingRegion, NDArray[np.bool_]] = {
        "tumour": foreground >= min(0.5, max(float(foreground.max()), 1e-3)),
        "body": values > _MIN_BODY_HU if task.z_score == "none" else np.ones_like(values, bool),
        **analysis.regions,
    }
    for name, voxels in regions.items():
        np.save(directory / f"{name}.npy", _sample_indices(voxels))

    is_soft = (values[..., 1:] > _SOFT_TISSUE_HU[0]) & (values[..., 1:] < _SOFT_TISSUE_HU[1])
    case = TrainingCase(
        kind=kind,
        shape_zyx=grid.shape_zyx,
        spacing_zyx_mm=grid.spacing_zyx_mm.tolist(),
        scan_spacing_zyx_mm=scan_grid.spacing_zyx_mm.tolist(),
        plane=scan_grid.plane,
        input_count=len(images),
        is_annotated=tuple(label is not None for label in labels),
        tumour_cc=tumour_cc,
        noise=float(np.median(np.abs(np.diff(values)[is_soft]))) if is_soft.any() else 0,
        midline_column=analysis.midline_column,
        posterior_lung_row=analysis.posterior_lung_row,
        voxel_counts={name: int(np.count_nonzero(voxels)) for name, voxels in regions.items()},
        source_lesion_cc=analysis.source_lesion_cc,
        statistics=statistics,
    )
    (directory / "case.json").write_text(case.model_dump_json(), encoding="utf-8")


def _join_labels(labels: Sequence[NDArray[np.float32] | None]) -> NDArray[np.float32]:
    return np.asarray(np.max([label for label in labels if label is not None], axis=0))


def _sample_indices(voxels: NDArray[np.bool_]) -> NDArray[np.int16]:
    flat = np.flatnonzero(voxels)
    flat = np.random.default_rng(0).choice(flat, min(len(flat), _MAX_SAMPLE_COUNT), replace=False)
    return np.transpose(np.unravel_index(flat, voxels.shape)).astype(np.int16)
