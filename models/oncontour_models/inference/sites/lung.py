"""The rules for lung CT, which follow from a mask of the aerated lungs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Floats, Grid, Image, Mask
from oncontour_core.report import Reason
from oncontour_models.bundles.manifest import Modality
from oncontour_models.inference.anatomy import (
    MIN_TISSUE_HU,
    Anatomy,
    Voxels,
    compute_body_mask,
    erode_slices,
)
from oncontour_models.inference.sites.generic import Site

MIN_LUNG_CC = 400
MAX_LESION_DISTANCE_MM = 25
"""A lung tumour has some part within this distance of aerated lung."""

_SEARCH_MARGIN_MM = 15
_ARTEFACT_MARGIN_MM = 60
_MAX_LESION_CROP_MM = 120
_MAX_CUT_AREA_CM2 = 10
_TRACHEA_CM2 = 5  # it counts as lung, and would extend the search into the neck
_MAX_GAS_HU = -960  # bowel and sinuses hold pure gas; lung, even with emphysema, is denser
_MIN_PARENCHYMA_FRACTION = 0.25
_MIN_COMPONENT_FRACTION = 0.1  # of the largest lung component
_END_NAMES_XYZ = (("on the right", "on the left"), ("in front", "behind"), ("below", "above"))


@dataclass(frozen=True, eq=False)
class LungAnatomy(Anatomy):
    """The body and the lungs."""

    lungs: Mask
    """Aerated lung only: large tumours, effusions and collapsed lobes lie outside it."""

    checks_coverage: ClassVar[bool] = True

    @override
    def validate(self, model_name: str) -> None:
        if (volume_cc := self.lungs.volume_cc) < MIN_LUNG_CC:
            raise UnusableInput(
                f"The scan shows {volume_cc:.0f} cc of lung, and the model {model_name} needs at "
                f"least {MIN_LUNG_CC} cc. Send a CT of the chest, in Hounsfield units.",
                code="no_lungs",
            )

    @override
    def compute_search_extent_mm(self) -> Floats:
        """Return the corners of the thorax, or of the body if there is no lung.

        The lungs are mirrored in the body's midline, since one of them may hold no air.
        """
        body_mm = self.body.compute_extent_mm()
        grid, voxels = self.lungs.grid, self.lungs.voxels
        areas_cm2 = voxels.sum(axis=(1, 2), keepdims=True) * grid.spacing_zyx_mm[1:].prod() / 100
        if not (below_trachea := voxels & (areas_cm2 > _TRACHEA_CM2)).any():
            return body_mm
        lungs_mm = Mask(below_trachea, grid).compute_extent_mm(margin_mm=_SEARCH_MARGIN_MM)
        thorax = self.body.crop(np.s_[self.body.grid.compute_enclosing_box(lungs_mm)[0], ::2, ::2])
        mirrored_mm = lungs_mm * (-1, 1, 1) + (2 * thorax.compute_extent_mm()[:, 0].mean(), 0, 0)
        return np.vstack([lungs_mm, mirrored_mm]).clip(body_mm.min(axis=0), body_mm.max(axis=0))

    @override
    def get_drop_reason(self, mask: Mask) -> str | None:
        if self._is_near_lungs(mask):
            return None
        return f"it is more than {MAX_LESION_DISTANCE_MM} mm from any lung"

    @override
    def check_coverage(self, scan_grid: Grid) -> Iterator[Reason]:
        if ends := " and ".join(self._list_cut_ends(scan_grid)):
            message = f"The lungs are cut off {ends}. A tumour beyond the scan is not seen."
            yield Reason(code="lungs_cut_off", message=message)

    @override
    def compute_artefact_extent_mm(self) -> Floats:
        return self.lungs.compute_extent_mm(margin_mm=_ARTEFACT_MARGIN_MM)

    def _is_near_lungs(self, mask: Mask) -> bool:
        extent_mm = mask.compute_extent_mm(margin_mm=MAX_LESION_DISTANCE_MM)
        lungs = self.lungs.crop(self.lungs.grid.compute_enclosing_box(extent_mm))
        if not lungs.voxels.any():
            return False
        distances_mm = ndimage.distance_transform_edt(~lungs.voxels, lungs.grid.spacing_zyx_mm)
        indices = lungs.grid.patient_to_index(mask.grid.index_to_patient(np.argwhere(mask.voxels)))
        sampled_mm = ndimage.map_coordinates(distances_mm, indices.T, order=0, mode="nearest")
        return bool(sampled_mm.min() <= MAX_LESION_DISTANCE_MM)

    def _list_cut_ends(self, scan_grid: Grid) -> list[str]:
        """Name each end of the scan whose outermost slice, in any orientation, contains lung."""
        grid, normal = self.lungs.grid, scan_grid.normal
        depths_mm = grid.index_to_patient(np.argwhere(self.lungs.voxels)) @ normal
        layer_mm = 2 * float(grid.spacing_zyx_mm.max())
        voxel_area_cm2 = 10 * float(grid.voxel_volumes_cc[0]) / layer_mm
        axis = int(np.abs(normal).argmax())
        names = _END_NAMES_XYZ[axis][:: int(np.sign(normal[axis]))]
        return [
            name
            for name, end_mm in zip(names, scan_grid.origins_mm[[0, -1]] @ normal, strict=True)
            if np.count_nonzero(np.abs(depths_mm - end_mm) < layer_mm) * voxel_area_cm2
            > _MAX_CUT_AREA_CM2
        ]


class LungSite(Site):
    """Searches the thorax, and drops lesions far from the lungs."""

    name: ClassVar[str] = "lung"
    uses_scan_statistics: ClassVar[bool] = False  # the check for lungs is stricter

    @override
    def find_anatomy(self, image: Image, modality: Modality) -> LungAnatomy:
        body = compute_body_mask(image, modality)
        air = body.voxels & ~(image.voxels > MIN_TISSUE_HU)
        return LungAnatomy(body, Mask(_select_lungs(air, image.voxels), image.grid))

    @override
    def is_lesion_crop(self, scan_grid: Grid) -> bool:
        return bool(np.ptp(scan_grid.compute_corners_mm(), axis=0)[:2].max() < _MAX_LESION_CROP_MM)


def _select_lungs(air: Voxels, hu: NDArray[np.float32]) -> Voxels:
    """Return the large components of `air` whose interior has the density of lung."""
    eroded = erode_slices(air, 1)
    labels, count = ndimage.label(eroded)
    interior = erode_slices(eroded, 1)
    interior[1:] &= air[:-1]
    interior[:-1] &= air[1:]
    sizes = np.bincount(labels[interior], minlength=count + 1)
    parenchyma_sizes = np.bincount(labels[interior & (hu > _MAX_GAS_HU)], minlength=count + 1)
    sizes[parenchyma_sizes < _MIN_PARENCHYMA_FRACTION * sizes] = 0
    is_lung = (sizes > 0) & (sizes >= _MIN_COMPONENT_FRACTION * sizes.max())
    return air & ~erode_slices(~is_lung[labels], 1)
