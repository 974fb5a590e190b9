"""Drawing augmented training crops, in the proportions of a recipe's mix."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Floats, Shape
from oncontour_models.inference.preprocessing import scale_to_channels
from oncontour_models.training.cases import CaseKind, SamplingRegion, TrainingCase
from oncontour_models.training.recipe import Recipe
from oncontour_models.training.sampling.alternative_labels import add_alternative_label
from oncontour_models.training.sampling.hard_negatives import HardNegative
from oncontour_models.training.sampling.intensity import list_intensity_transforms
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.sampling.spatial import (
    Crop,
    CropTarget,
    DeviceCaseCache,
    SpatialTransform,
    draw_transform,
    extract_crop,
    reflect_index,
)
from oncontour_models.training.sites import get_training_site

_MAX_HARD_NEGATIVES = 300
_CENTRAL_PROBABILITY = 0.4  # many lung cancers start at the hilum
_MIN_CENTRAL_RADIUS_MM = 13
_RADIUS_MM_OF_1_CC = 6.2
# A case is drawn in proportion to this power of its voxel count in the region.
_POWERS: dict[SamplingRegion, float] = {"tumour": 0.25, "body": 1.0, "lung": 0.8, "hilum": 0.8}
_REGIONS_BY_KIND: dict[str, SamplingRegion] = {"foreground": "tumour", "random": "body"}


class CropSampler:
    """Draws crops from `cases` on `device`, and never reads a value back from that device.

    Raises `UnusableInput` if no case has a label that is not empty.
    """

    def __init__(self, cases: list[TrainingCase], recipe: Recipe, device: torch.device) -> None:
        self.cases = [case for case in cases if case.supports_random_crops]
        if not any(case.tumour_cc for case in self.cases):
            raise UnusableInput("No training scan has a tumour in its label.", code="no_foreground")
        self.device = device
        self.hard_negatives: deque[HardNegative] = deque(maxlen=_MAX_HARD_NEGATIVES)
        self._recipe, self._case_cache = recipe, DeviceCaseCache(device)
        self._phantoms = [case for case in cases if case.kind == CaseKind.PHANTOM]
        self._cubes = [case for case in cases if case.kind == CaseKind.CUBE]
        self._has_source_lesions = any(case.source_lesion_cc for case in cases)
        self._weights = {
            region: [case.voxel_counts.get(region, 0) ** power for case in self.cases]
            for region, power in _POWERS.items()
        }
        task, augmentation = recipe.task, recipe.augmentation
        site = get_training_site(task)
        self._transforms = [
            *site.list_content_transforms(cases, self._case_cache, augmentation),
            *([add_alternative_label] if task.prompt_channel_count else []),
            *list_intensity_transforms(task, site, augmentation),
        ]

    def draw_crop(self, shape_zyx: Shape, random_source: RandomSource) -> Crop:
        """Return one crop of a random kind, with every augmentation applied."""
        task, kind = self._recipe.task, self._draw_kind(random_source)
        is_central = (
            kind in ("synthetic", "pasted", "lung")
            and any(self._weights["hilum"])
            and random_source.bernoulli(_CENTRAL_PROBABILITY)
        )
        case, target_zyx = self._draw_position(kind, random_source, is_central=is_central)
        on_tumour = kind in ("foreground", "cube")
        spatial = draw_transform(
            case,
            target_zyx,
            shape_zyx,
            self._recipe.augmentation,
            random_source,
            on_tumour=on_tumour,
            centred=bool(task.prompt_channel_count),
        )
        crop = extract_crop(
            spatial, self._case_cache, random_source, fill_values=task.padding_values
        )
        radius_mm = _draw_radius_mm(random_source)
        if on_tumour:
            radius_mm = _RADIUS_MM_OF_1_CC * case.tumour_cc ** (1 / 3)
        elif is_central:
            radius_mm = max(radius_mm, _MIN_CENTRAL_RADIUS_MM)
        crop.target = CropTarget(kind, spatial.from_case(target_zyx), radius_mm, is_central)
        for transform in self._transforms:
            transform(crop, random_source)
        return crop

    def build_input_batch(self, crops: list[Crop]) -> Tensor:
        """Return (batch, channels, z, y, x), channels-last in memory and with no prompt set."""
        task, volumes = self._recipe.task, torch.stack([crop.volumes for crop in crops], dim=1)
        channels = scale_to_channels(volumes.unbind(), task)
        channels += [torch.zeros_like(volumes[0]) for _ in range(task.prompt_channel_count)]
        return torch.stack(channels, dim=-1).movedim(-1, 1)

    def make_hard_negative(
        self, transform: SpatialTransform, index_zyx: Floats
    ) -> HardNegative | None:
        """Map an index of a crop to its case. None if random crops are not drawn from that case."""
        if not transform.case.supports_random_crops:
            return None
        index = transform.to_case(index_zyx)
        for axis, bounds in enumerate(transform.bounds):
            index[axis] = reflect_index(index[axis], bounds)
        z, y, x = index.clip(0, np.array(transform.case.shape_zyx) - 1).tolist()
        return [case is transform.case for case in self.cases].index(True), z, y, x

    def _draw_kind(self, random_source: RandomSource) -> str:
        has_lung = any(self._weights["lung"])
        is_available = {
            "cube": bool(self._cubes),
            "synthetic": has_lung,
            "lung": has_lung,
            "pasted": has_lung and self._has_source_lesions,
            "hard_negative": bool(self.hard_negatives),
            "phantom": bool(self._phantoms),
        }
        weights = {
            kind: weight for kind, weight in self._recipe.mix if is_available.get(kind, True)
        }
        return random_source.choice(list(weights), list(weights.values()))

    def _draw_position(
        self, kind: str, random_source: RandomSource, *, is_central: bool
    ) -> tuple[TrainingCase, Floats]:
        rng = random_source.rng
        if kind == "hard_negative":
            case_index, *index_zyx = self.hard_negatives[rng.integers(len(self.hard_negatives))]
            return self.cases[case_index], np.array(index_zyx)
        if kind == "cube":
            case = random_source.choice(self._cubes, [cube.tumour_cc**0.25 for cube in self._cubes])
            return case, np.asarray(np.median(case.load_sample_indices("tumour"), axis=0))
        region = _REGIONS_BY_KIND.get(kind, "hilum" if is_central else "lung")
        if kind == "phantom":
            case = self._phantoms[rng.integers(len(self._phantoms))]
        else:
            case = random_source.choice(self.cases, self._weights[region])
        indices = case.load_sample_indices(region)
        return case, indices[rng.integers(len(indices))]


def _draw_radius_mm(random_source: RandomSource) -> float:
    """Half of the radii are large, since few training sets have enough large lesions."""
    if random_source.bernoulli(0.5):
        return random_source.uniform(18, 52)
    return float(np.exp(random_source.uniform(np.log(5.5), np.log(30))))
