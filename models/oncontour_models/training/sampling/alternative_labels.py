"""Other plausible labels for one image.

A network soon draws its training labels with no prompt, and would then learn to ignore prompts.
Corrections that lead to another label teach it to obey them where the image is ambiguous.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, interpolate

from oncontour_models.training.lung.painting import PaintRegion, make_full_paint_region
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.sampling.spatial import Crop

_EDIT_WEIGHTS = {"none": 0.4, "subset": 0.24, "painted": 0.14, "invasion": 0.22}
_MIN_SUBSET_RADIUS_MM = 14
_SOFT_TISSUE_HU = (-30, 130)


def add_alternative_label(crop: Crop, random_source: RandomSource) -> None:
    """Set `crop.alternative_label`: the label, often with a part removed or added, or a new edge.

    An added part may be of `crop.mimic_mask`, which a clinician may decide to include.
    """
    radius_mm, painted = crop.target.radius_mm, crop.mimic_mask
    label, region = crop.label, make_full_paint_region(crop, random_source)
    edit = random_source.choice(list(_EDIT_WEIGHTS), list(_EDIT_WEIGHTS.values()))
    if edit == "subset" and radius_mm > _MIN_SUBSET_RADIUS_MM:
        label = label * _draw_blob(region, label > 0.5, radius_mm * random_source.uniform(0.8, 1.5))
    elif edit == "painted" and painted is not None:
        solid = (3 * _smooth(painted.float(), 1) - 0.7).clamp_(0, 1)
        seeds = (solid > 0.9) & ((_smooth(label, 2) > 0.02) | (label.max() < 0.5))
        added = solid * _draw_blob(region, seeds, radius_mm * random_source.uniform(0.8, 2.2))
        label = torch.maximum(label, added)
    elif edit == "invasion":
        added = _draw_blob(
            region, (label - 0.5).abs() < 0.4, radius_mm * random_source.uniform(0.3, 1) + 5
        )
        if len(crop.lung_distance_mm):
            tissue = (crop.values > _SOFT_TISSUE_HU[0]) & (crop.values < _SOFT_TISSUE_HU[1])
            added *= (4 * _smooth(tissue.float(), 1) - 1.2).clamp_(0, 1)
        label = torch.maximum(label, added)
    crop.alternative_label = _move_edge(label, region) if random_source.bernoulli(0.5) else label


def _draw_blob(region: PaintRegion, seeds: Tensor, radius_mm: float) -> Tensor:
    distance_mm = region.measure_ellipsoid_mm(region.draw_offsets_mm(seeds))
    distance_mm.add_(region.draw_noise(radius_mm + 8), alpha=0.12 * radius_mm)
    return (radius_mm - distance_mm).sigmoid_()


def _move_edge(label: Tensor, region: PaintRegion) -> Tensor:
    """A smoother outline, up to about 4 mm wider or 1 mm tighter, by a smoothly varying amount."""
    random_source = region.random_source
    level = random_source.uniform(0.1, 0.55) + random_source.uniform(0, 0.12) * region.draw_noise(
        35
    )
    moved = (8 * (_smooth(label, 2) - level.clamp_(0.07, 0.7)) + 0.5).clamp_(0, 1)
    return torch.where(moved.sum() > 0.7 * label.sum(), moved, label)


def _smooth(values: Tensor, pass_count: int) -> Tensor:
    coarse = avg_pool3d(values[None, None], (1, 2, 2))
    for _ in range(pass_count):
        coarse = avg_pool3d(coarse, 3, 1, 1, count_include_pad=False)
    fine: Tensor = interpolate(coarse, values.shape, mode="trilinear")
    return fine[0, 0]
