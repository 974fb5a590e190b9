"""A labelled scan on disk, and the inventory of those in a directory."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import override

import numpy as np

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.pixels import read_pixels
from oncontour_core.imaging.dicom.series import Series, read_series
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.nifti import read_nifti, read_nifti_labels
from oncontour_core.imaging.resampling import resample_mask
from oncontour_core.imaging.structures.labels import StructureSet


@dataclass(frozen=True, eq=False)
class LabelledScan:
    """The scans and labels of one case. Every mask is on the first scan's grid."""

    scans: tuple[Image, ...]
    """One for each input of the task, each on its own grid, in one patient coordinate system."""
    labels: tuple[Mask | None, ...]
    """One for each structure of the task; None where this case does not annotate it."""
    ignored: Mask | None = None
    """Voxels that count neither for nor against a prediction."""

    @property
    def scan(self) -> Image:
        """The first input, on which the labels are drawn."""
        return self.scans[0]

    @cached_property
    def label(self) -> Mask:
        """The union of the annotated structures."""
        masks = (label.voxels for label in self.labels if label is not None)
        return Mask(reduce(np.logical_or, masks), self.scan.grid)


LabelMasks = tuple[tuple[Mask | None, ...], Mask | None]
"""The `labels` and `ignored` of a `LabelledScan`."""


@dataclass(frozen=True)
class NiftiLabel:
    """The structures in a NIfTI label map."""

    path: Path
    values: tuple[tuple[float, ...] | None, ...]
    """The voxel values of each structure; None where it is not annotated."""
    ignored: tuple[float, ...] = ()

    def load_masks(self, grid: Grid) -> LabelMasks:
        """Return the masks on `grid`, whose axes the file may store in another order."""
        image = read_nifti_labels(self.path)
        check_mask_grid(image.grid, grid)

        def extract_mask(values: tuple[float, ...]) -> Mask:
            return resample_mask(Mask(np.isin(image.voxels, values), image.grid), grid)

        labels = tuple(None if values is None else extract_mask(values) for values in self.values)
        return labels, extract_mask(self.ignored) if self.ignored else None


@dataclass(frozen=True)
class DicomLabel:
    """The structures in an RT Structure Set or a Segmentation."""

    path: Path
    member: str
    """Its name among the files of `path`, which may be a zip."""
    names: tuple[tuple[str, ...], ...]
    """The ROI names of each structure; empty where it is not annotated."""
    ignored: tuple[str, ...] = ()

    def load_masks(self, series: Series) -> LabelMasks:
        """Return the masks on the grid of `series`."""
        structure_set = read_structure_set(self.path, self.member)
        labels = (
            structure_set.read_label(series, names) if names else None for names in self.names
        )
        ignored = structure_set.read_label(series, self.ignored) if self.ignored else None
        return tuple(labels), ignored


@dataclass(frozen=True)
class SeriesFiles:
    """The files or zips that hold one DICOM series."""

    paths: tuple[Path, ...]
    series_instance_uid: str

    def load_scan(self) -> tuple[Series, Image]:
        """Return the series' headers and its pixels."""
        with open_sources(self.paths) as sources:
            series = read_series(sources, series_selector=self.series_instance_uid)
            return series, read_pixels(series)


@dataclass(frozen=True)
class CaseEntry(ABC):
    """A case on disk, whose pixels have not been read."""

    name: str
    patient: str
    rois: tuple[str, ...]
    """The names of the ROIs in its labels, for display."""

    @abstractmethod
    def load_case(self) -> LabelledScan:
        """Read the scans and labels. Raises `UnusableInput` if a file cannot be used."""

    @property
    @abstractmethod
    def files(self) -> tuple[Path, ...]:
        """Every file that `load_case` reads."""


@dataclass(frozen=True)
class NiftiEntry(CaseEntry):
    """A case with one NIfTI image for each input."""

    images: tuple[Path, ...]
    label: NiftiLabel

    @override
    def load_case(self) -> LabelledScan:
        scans = tuple(map(read_nifti, self.images))
        if not all(np.isfinite(scan.voxels).all() for scan in scans):
            raise UnusableInput("The image contains NaN or infinity.", code="non_finite_image")
        return LabelledScan(scans, *self.label.load_masks(scans[0].grid))

    @property
    @override
    def files(self) -> tuple[Path, ...]:
        return *self.images, self.label.path


@dataclass(frozen=True)
class DicomEntry(CaseEntry):
    """A case with one DICOM series for each input."""

    inputs: tuple[SeriesFiles, ...]
    label: DicomLabel | NiftiLabel

    @override
    def load_case(self) -> LabelledScan:
        series, scans = zip(*(files.load_scan() for files in self.inputs), strict=True)
        return LabelledScan(scans, *self.load_masks(series[0]))

    def load_masks(self, series: Series) -> LabelMasks:
        """Return the masks on the grid of `series`, the first input."""
        if isinstance(self.label, DicomLabel):
            return self.label.load_masks(series)
        return self.label.load_masks(series.grid)

    @property
    @override
    def files(self) -> tuple[Path, ...]:
        return *(path for files in self.inputs for path in files.paths), self.label.path


@dataclass
class CaseInventory:
    """The usable and the excluded cases of a directory."""

    entries: list[CaseEntry] = field(default_factory=list)
    excluded: list[tuple[str, str]] = field(default_factory=list)
    """Each name with its reason."""
    roi_names: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)


def read_structure_set(path: Path, member: str) -> StructureSet:
    """Parse the file named `member` in `path`, which is that file or a zip."""
    with open_sources(path) as sources:
        return StructureSet.parse(next(file for file in sources if file.name == member).read())


def check_mask_grid(mask_grid: Grid, image_grid: Grid) -> None:
    """Raise `UnusableInput` unless both grids have the same voxels, in any axis order."""
    if not mask_grid.has_same_voxels(image_grid):
        raise UnusableInput(
            "The mask is not on its image's grid. Export both again.", code="grid_mismatch"
        )
