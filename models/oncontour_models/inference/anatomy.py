"""The body mask of an axial volume, and the anatomical rules that hold at any site."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Floats, Grid, Image, Mask
from oncontour_core.report import Reason
from oncontour_models.bundles.manifest import Modality

Voxels = NDArray[np.bool_]

PIXEL_MM = 4.0
"""The spacing at which anatomy is found, which suffices for window planning and QA."""
MIN_TISSUE_HU = -400

_MIN_MR_TISSUE_FRACTION = 0.1  # of the 99th percentile


@dataclass(frozen=True, eq=False)
class Anatomy:
    """One scan's body. A site's subclass adds its organs and overrides the rules."""

    body: Mask

    checks_coverage: ClassVar[bool] = False
    """Whether `check_coverage` detects a scan that ends too early."""

    def validate(self, model_name: str) -> None:
        """Raise `UnusableInput` if the scan does not show the anatomy that the model needs."""
        if not self.body.voxels.any():
            raise UnusableInput(
                "The scan shows no patient. Send the planning scan.",
                code="no_patient",
            )

    def compute_search_extent_mm(self) -> Floats:
        """Return (n, 3) points whose bounding box the first pass must cover."""
        return self.body.compute_extent_mm()

    def get_drop_reason(self, mask: Mask) -> str | None:
        """Return why no lesion can lie at `mask`, or None if one can."""
        return None

    def check_coverage(self, scan_grid: Grid) -> Iterator[Reason]:
        """Yield a QA reason if `scan_grid` ends inside the site's organs."""
        yield from ()

    def compute_artefact_extent_mm(self) -> Floats | None:
        """Return the corners of the box in which metal may hide a lesion; None for no check."""
        return None


def compute_body_mask(image: Image, modality: Modality) -> Mask:
    """Return the body in an axial `image` of raw intensities, without the couch."""
    if modality == "MR":
        return Mask(compute_mr_body_mask(image.voxels), image.grid)
    tissue = _remove_couch(image.voxels > MIN_TISSUE_HU, float(image.grid.spacing_zyx_mm[2]))
    return Mask(_fill_enclosed(tissue), image.grid)


def compute_mr_body_mask(voxels: NDArray[np.float32]) -> Voxels:
    """Return the voxels enclosed by signal, with a threshold relative to the 99th percentile."""
    low, high = np.percentile(voxels[:, ::3, ::3], (0, 99))
    floor = min(low, 0)
    return _fill_enclosed(voxels > floor + _MIN_MR_TISSUE_FRACTION * (high - floor))


def erode_slices(voxels: Voxels, iterations: int) -> Voxels:
    """Erode each slice with a cross, treating the outside of the image as foreground."""
    for _ in range(iterations):
        previous, voxels = voxels, voxels.copy()
        voxels[:, 1:] &= previous[:, :-1]
        voxels[:, :-1] &= previous[:, 1:]
        voxels[:, :, 1:] &= previous[:, :, :-1]
        voxels[:, :, :-1] &= previous[:, :, 1:]
    return voxels


def _remove_couch(tissue: Voxels, pixel_mm: float) -> Voxels:
    """Keep the largest component that survives an erosion, which removes thin shells."""
    iterations = max(1, round(PIXEL_MM / pixel_mm))
    labels, count = ndimage.label(erode_slices(tissue, iterations))
    if count == 0:
        return np.zeros_like(tissue)
    core = labels == np.bincount(labels.ravel())[1:].argmax() + 1
    return tissue & ~erode_slices(~core, 3 * iterations)


def _fill_enclosed(tissue: Voxels) -> Voxels:
    """Fill voxels with tissue on all four sides. Unlike hole filling, this tolerates a gap."""
    inside = np.ones_like(tissue)
    for axis in (1, 2):
        inside &= np.logical_or.accumulate(tissue, axis=axis)
        inside &= np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis=axis), axis)
    return inside
