"""The training rules for lung CT: synthetic lesions, benign findings and a lung target."""

from functools import partial
from pathlib import Path
from typing import ClassVar, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oncontour_core.imaging.geometry import Image, Mask
from oncontour_models.datasets.entries import LabelledScan
from oncontour_models.training.cases import CaseKind, TrainingCase
from oncontour_models.training.generic_site import CropTransform, SiteAnalysis, TrainingSite
from oncontour_models.training.lung import mimics
from oncontour_models.training.lung.case_analysis import analyse_lung_case, classify_lung_case
from oncontour_models.training.lung.synthesis import paste_lesion, synthesise_lesion
from oncontour_models.training.recipe import Augmentation
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.sampling.spatial import Crop, DeviceCaseCache

_DISTAL_COLLAPSE_PROBABILITY = 0.3  # for a central lesion
_NODE_PROBABILITY = 0.12
_PNEUMONIA_PROBABILITIES = {"lung": 0.3, "cube": 0.03}
_MIMICS = (
    (0.35, mimics.add_dependent_opacity),
    (0.22, mimics.add_infiltrate),
    (0.2, mimics.add_scar),
    (0.15, mimics.add_pleural_thickening),
    (0.1, mimics.add_effusion),
    (0.03, mimics.add_collapse),
)


class LungTrainingSite(TrainingSite):
    """Deep supervision also predicts the lungs' outline.

    Unlike a tumour it is in nearly every crop, and it tells a mass from the heart or the liver.
    """

    auxiliary_target_count: ClassVar[int] = 1

    @override
    def classify_case(self, label: Mask) -> CaseKind:
        return classify_lung_case(label)

    @override
    def analyse_case(
        self,
        case: LabelledScan,
        kind: CaseKind,
        image: Image,
        label: NDArray[np.float32],
        directory: Path,
    ) -> SiteAnalysis:
        return analyse_lung_case(case, kind, image, label, directory)

    @override
    def list_content_transforms(
        self, cases: list[TrainingCase], case_cache: DeviceCaseCache, augmentation: Augmentation
    ) -> list[CropTransform]:
        source_cases = [case for case in cases if case.source_lesion_cc]
        add_lesion = partial(_add_lesion, source_cases, case_cache)
        return [_add_mimics, add_lesion] if augmentation.intensity else [add_lesion]

    @override
    def list_intensity_transforms(self) -> list[CropTransform]:
        return [_vary_lung_density]

    @override
    def build_auxiliary_targets(self, crops: list[Crop], labels: Tensor) -> list[Tensor]:
        lungs = torch.stack([crop.lung_distance_mm for crop in crops])[:, None] < 0
        return [torch.maximum(labels, lungs.float())]


def _add_mimics(crop: Crop, random_source: RandomSource) -> None:
    """Paint findings that are no tumour, and mark their solid parts in `crop.mimic_mask`."""
    target = crop.target
    kind, centre_zyx = target.kind, target.centre_zyx
    if kind == "phantom":
        return
    was_aerated, is_cube = crop.values < -500, kind == "cube"
    for probability, add_mimic in _MIMICS:
        if random_source.bernoulli(probability * (0.4 if is_cube else 1)):
            add_mimic(crop, centre_zyx, random_source)
    if random_source.bernoulli(_PNEUMONIA_PROBABILITIES.get(kind, 0.07)):
        offset_mm = random_source.rng.normal(0, 10 if kind == "lung" else 30, 3)
        mimics.add_consolidation(crop, centre_zyx + offset_mm / crop.spacing_zyx_mm, random_source)
    if random_source.bernoulli(0.08 if is_cube else _DISTAL_COLLAPSE_PROBABILITY) and (
        is_cube or (target.is_central and kind != "lung")
    ):
        is_wedge = random_source.bernoulli(0.55)
        add_collapse = mimics.add_collapse if is_wedge else mimics.add_lobar_collapse
        add_collapse(crop, centre_zyx, random_source, tumour_mm=target.radius_mm)
    crop.mimic_mask = was_aerated & (crop.values > -300)
    if not is_cube and random_source.bernoulli(_NODE_PROBABILITY):
        crop.mimic_mask |= mimics.add_lymph_node(crop, random_source) > 0.5


def _add_lesion(
    source_cases: list[TrainingCase],
    case_cache: DeviceCaseCache,
    crop: Crop,
    random_source: RandomSource,
) -> None:
    """Add the synthetic or pasted lesion that the crop's kind calls for, if any."""
    target = crop.target
    if target.kind == "synthetic" or (target.kind == "phantom" and random_source.bernoulli(0.5)):
        synthesise_lesion(
            crop, target.centre_zyx, target.radius_mm, random_source, central=target.is_central
        )
    elif target.kind == "pasted":
        weights = [case.source_lesion_cc**0.6 for case in source_cases]
        lesion = case_cache.read_box(random_source.choice(source_cases, weights), "source_lesion")
        paste_lesion(crop, target.centre_zyx, lesion, random_source, central=target.is_central)


def _vary_lung_density(crop: Crop, random_source: RandomSource) -> None:
    """Planning scans are taken in free breathing, and diagnostic ones in inspiration."""
    if random_source.bernoulli(0.6):
        aerated = (crop.values / -1000).clamp_(0, 1) * (crop.lung_distance_mm < 2)
        crop.values.add_(aerated, alpha=random_source.uniform(-50, 180))
