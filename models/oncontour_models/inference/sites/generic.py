"""The rules for a site that has none of its own: the whole body is searched."""

from typing import ClassVar

from oncontour_core.imaging.geometry import Grid, Image
from oncontour_models.bundles.manifest import Modality
from oncontour_models.inference.anatomy import Anatomy, compute_body_mask


class Site:
    """Finds a scan's `Anatomy`, whose methods hold the rules that depend on the scan."""

    name: ClassVar[str] = "generic"
    uses_scan_statistics: ClassVar[bool] = True
    """Whether a scan is compared with the statistics of the training cases."""

    def find_anatomy(self, image: Image, modality: Modality) -> Anatomy:
        """Return the anatomy in an axial `image` of raw intensities."""
        return Anatomy(compute_body_mask(image, modality))

    def is_lesion_crop(self, scan_grid: Grid) -> bool:
        """Return whether a scan is a crop around one lesion, too small to show the anatomy."""
        return False
