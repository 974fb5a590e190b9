"""A preprocessed case, as files that are memory-mapped only while a crop is extracted."""

from enum import StrEnum
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from oncontour_core.imaging.geometry import Floats, Plane, Shape
from oncontour_models.inference.scan_statistics import Statistics

SOURCE_LESION_VOXEL_MM = 1.25
MAX_LUNG_DISTANCE_MM = 100
"""Upper bound of the stored distance from the lungs."""

SamplingRegion = Literal["tumour", "body", "lung", "hilum"]


class CaseKind(StrEnum):
    """What a case contains. The values are stored in `plan.json` and shown in the card."""

    SCAN = "scan"
    NORMAL = "normal"
    """A scan with an empty label."""
    SLAB = "slab"
    """Only the slices through the tumour."""
    LESION_CROP = "close-up"
    """A tight crop around a lesion, of use only as a source of pasted lesions."""
    CUBE = "cube"
    """A crop with a tumour in its centre and enough surroundings for a refiner to learn from."""
    PHANTOM = "plastic"


class TrainingCase(BaseModel):
    """The metadata of a preprocessed case, whose arrays are in `directory`."""

    model_config = ConfigDict(frozen=True)

    directory: Path = Path()
    name: str = ""
    patient: str = ""
    kind: CaseKind
    shape_zyx: Shape
    spacing_zyx_mm: tuple[float, float, float]
    scan_spacing_zyx_mm: tuple[float, float, float]
    plane: Plane
    input_count: int = 1
    is_annotated: tuple[bool, ...] = (True,)
    """For each structure. The label of one that is not annotated is all zeros."""
    tumour_cc: float
    """Of the union of the structures."""
    noise: float
    """Of soft tissue, in Hounsfield units."""
    midline_column: float
    posterior_lung_row: float
    voxel_counts: dict[SamplingRegion, int]
    source_lesion_cc: float
    """0 unless it has a solid lesion to paste."""
    statistics: Statistics = {}

    @property
    def supports_random_crops(self) -> bool:
        """Whether it is a real scan from which crops can be extracted at any position."""
        return self.kind in (CaseKind.SCAN, CaseKind.NORMAL, CaseKind.SLAB)

    @classmethod
    def from_directory(cls, directory: Path, name: str, patient: str) -> Self:
        """Read `case.json`. The cache stores no names, so `name` and `patient` are added here."""
        stored = cls.model_validate_json((directory / "case.json").read_bytes())
        return stored.model_copy(update={"directory": directory, "name": name, "patient": patient})

    def load_array(self, name: Literal["voxels", "source_lesion"]) -> NDArray[np.float16]:
        """Return (layers, z, y, x), each less its value outside the case, so that padding is zeros.

        The layers are each input's intensity, each structure's fraction of the voxel and, in the
        `voxels` of a lung CT, the distance in mm from the lungs' outline, negative inside.
        """
        array: NDArray[np.float16] = np.load(self.directory / f"{name}.npy", mmap_mode="r")
        return array

    def load_sample_indices(self, region: SamplingRegion) -> Floats:
        """Return (n, 3): the (z, y, x) indices of a sample of the voxels of `region`."""
        return np.asarray(np.load(self.directory / f"{region}.npy"), float)
