"""The training rules for a site that has none of its own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from oncontour_core.imaging.geometry import Image, Mask
from oncontour_models.datasets.entries import LabelledScan
from oncontour_models.training.cases import CaseKind, SamplingRegion, TrainingCase
from oncontour_models.training.recipe import Augmentation
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.sampling.spatial import Crop, DeviceCaseCache

CropTransform = Callable[[Crop, RandomSource], None]
"""Changes a crop in place, and reads nothing back from its device."""


@dataclass(frozen=True, eq=False)
class SiteAnalysis:
    """What a site's rules add to a preprocessed case."""

    lung_distance_mm: NDArray[np.float32] | None = None
    regions: dict[SamplingRegion, NDArray[np.bool_]] = field(default_factory=dict)
    """Further regions on which crops are centred."""
    midline_column: float = 0
    posterior_lung_row: float = 0
    source_lesion_cc: float = 0


class TrainingSite:
    """The steps of training that depend on the anatomical site. These add nothing."""

    auxiliary_target_count: ClassVar[int] = 0
    """How many masks, besides the structures, deep supervision predicts."""

    def classify_case(self, label: Mask) -> CaseKind:
        """Return the kind of a case, from the union of its labels."""
        return CaseKind.SCAN if label.voxels.any() else CaseKind.NORMAL

    def analyse_case(
        self,
        case: LabelledScan,
        kind: CaseKind,
        image: Image,
        label: NDArray[np.float32],
        directory: Path,
    ) -> SiteAnalysis:
        """Analyse the preprocessed `image` and `label`, and write further files to `directory`."""
        return SiteAnalysis()

    def list_content_transforms(
        self, cases: list[TrainingCase], case_cache: DeviceCaseCache, augmentation: Augmentation
    ) -> list[CropTransform]:
        """Return the transforms that add lesions and other findings, which may be from `cases`."""
        return []

    def list_intensity_transforms(self) -> list[CropTransform]:
        """Return the transforms that precede the general intensity augmentation."""
        return []

    def build_auxiliary_targets(self, crops: list[Crop], labels: Tensor) -> list[Tensor]:
        """Return each auxiliary target as (batch, 1, z, y, x), given the crops' `labels`."""
        return []
