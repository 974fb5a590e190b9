"""Lesions drawn into real scans, since few clinics have enough large or central ones."""

import numpy as np
import torch
from torch import Tensor

from oncontour_core.imaging.geometry import AIR_HU, Floats
from oncontour_models.training.cases import SOURCE_LESION_VOXEL_MM
from oncontour_models.training.lung.painting import PaintRegion, make_paint_region
from oncontour_models.training.sampling.intensity import blur_volume
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.sampling.spatial import Crop, sample_layers

_MIN_BONE_OR_CONTRAST_HU = 115
_MAX_AERATED_HU = -200
_MIN_SOLID_HU = -400
_SPICULE_WAVES = 6


def synthesise_lesion(
    crop: Crop, centre_zyx: Floats, radius_mm: float, random_source: RandomSource, *, central: bool
) -> None:
    """Add and label a lobulated mass, sometimes with spicules, a halo, bronchi or a cavity."""
    if (region := make_paint_region(crop, centre_zyx, 1.6 * radius_mm + 10, random_source)) is None:
        return
    uniform, noise = random_source.uniform, region.draw_noise
    offsets = region.project_offsets(
        random_source.draw_rotation() / random_source.rng.uniform(0.7, 1.3, 3)
    )
    distance_mm = offsets.norm(dim=-1)
    depth_mm = radius_mm - distance_mm
    depth_mm.add_(noise(1.1 * radius_mm), alpha=radius_mm * uniform(0.05, 0.24))
    depth_mm.add_(noise(0.45 * radius_mm + 2), alpha=radius_mm * uniform(0.02, 0.12))
    allowed_depth_mm = _draw_allowed_depth_mm(region, central=central)
    edge_mm = depth_mm + uniform(0, 2.5) * noise(uniform(3.5, 7))
    if random_source.bernoulli(0.45):
        waves = random_source.rng.normal(0, 3 + radius_mm / 4, (3, _SPICULE_WAVES))
        ripples = (
            ((offsets / (distance_mm[..., None] + 1)) @ random_source.to_tensor(waves))
            .sin_()
            .sum(dim=-1)
        )
        spikes_mm = (ripples - 1.2).relu_() * uniform(1.5, 5) * (region.lung_distance_mm < 0)
        edge_mm += spikes_mm
        depth_mm += 0.4 * spikes_mm
    depth_mm, edge_mm = (
        torch.minimum(depth_mm, allowed_depth_mm),
        torch.minimum(edge_mm, allowed_depth_mm),
    )

    hu = uniform(5, 60) + uniform(0, 12) * noise(14)
    if random_source.bernoulli(0.15):
        cavity = (depth_mm - radius_mm * uniform(0.3, 0.7) + 0.2 * radius_mm * noise(12)).sigmoid_()
        hu += cavity * random_source.choice((-950, -600, -25), (1, 1, 2))
    if random_source.bernoulli(0.15):
        hu -= uniform(300, 800) * region.draw_bronchi()
    if random_source.bernoulli(0.55):
        extent_mm = uniform(2, 8) * (0.5 * noise(9)).exp_()
        region.increase_density(uniform(0.5, 2.5) * (edge_mm.clamp(max=0) / extent_mm).exp_())
    region.blend_tissue(hu, (edge_mm / uniform(0.4, 1.2)).sigmoid_())
    # A GTV is drawn in the lung window, which puts its edge a little outside the solid part.
    region.add_to_label((depth_mm / 1.5 + 0.5 + uniform(0.5, 1.7)).clamp_(0, 1))


def paste_lesion(
    crop: Crop,
    centre_zyx: Floats,
    source_lesion: Tensor,
    random_source: RandomSource,
    *,
    central: bool,
) -> None:
    """Add and label another case's lesion, rotated and enlarged, with the strands around it."""
    size_mm = max(source_lesion.shape[1:]) * SOURCE_LESION_VOXEL_MM
    zoom = random_source.uniform(0.9, float(np.clip(115 / size_mm, 1.1, 2.4)))
    if (
        region := make_paint_region(crop, centre_zyx, 0.65 * zoom * size_mm, random_source)
    ) is None:
        return
    axes = random_source.draw_rotation() / (
        zoom * random_source.rng.uniform(0.85, 1.15, 3) * SOURCE_LESION_VOXEL_MM
    )
    corner = (1 - np.array(source_lesion.shape[1:])) / 2
    hu, inside = sample_layers(
        source_lesion, region.project_offsets(axes).movedim(-1, 0), random_source, corner=corner
    )
    hu = (hu + AIR_HU).clamp_(max=random_source.uniform(40, 110))
    inside *= _draw_allowed_depth_mm(region, central=central).sigmoid_()
    near = blur_volume(inside, (0.4, 0.6, 0.6))
    strands = (blur_volume(near, (0.4, 0.6, 0.6)) * 6).clamp_(max=1) * (hu < _MAX_AERATED_HU)
    region.hu.add_(strands * (hu - region.hu).relu_())
    hu = torch.where(region.hu > _MAX_AERATED_HU, hu.clamp(min=20), torch.maximum(hu, region.hu))
    region.blend_tissue(hu, (2 * near).clamp_(max=1))
    # Enlarged, a generous outline or a rim of ground glass would teach that plain lung is tumour.
    solid = blur_volume((region.hu > _MIN_SOLID_HU).float(), (0.3, 0.6, 0.6)) > 0.03
    region.add_to_label((2.5 * near - 0.2).clamp_(0, 1) * solid)


def _draw_allowed_depth_mm(region: PaintRegion, *, central: bool) -> Tensor:
    """How far each voxel is inside what a lesion may fill: the lung, and some way beyond it.

    It passes more easily through fat than through muscle, and spares bone, vessels full of
    contrast, the other side of the chest and, as a rule, the main airways.
    """
    random_source, lung_distance_mm = region.random_source, region.lung_distance_mm
    invasion_mm = (
        random_source.uniform(1, 5)
        if random_source.bernoulli(0.7)
        else random_source.uniform(5, 18)
    )
    if central:
        invasion_mm = random_source.uniform(4, 36)
    hu = blur_volume(region.hu, (0.4, 0.66, 0.66))
    firm = ((hu + 30) / 60).clamp_(0, 1) * (lung_distance_mm > 0)
    allowed_depth_mm = invasion_mm - lung_distance_mm * (1 + random_source.uniform(0.2, 1) * firm)
    leftwards_mm = region.crop.compute_left_offsets_mm()[region.box]
    midline_distance_mm = leftwards_mm if region.crop.is_left(region.centre_zyx) else -leftwards_mm
    allowed_depth_mm = torch.minimum(
        allowed_depth_mm, midline_distance_mm + random_source.uniform(0, 20)
    )
    spared = (hu > _MIN_BONE_OR_CONTRAST_HU) & (lung_distance_mm > 2)
    if central and random_source.bernoulli(0.75):
        spared |= (hu < -930) & (leftwards_mm.abs() < 35)
    return torch.minimum(allowed_depth_mm, 9 - 30 * blur_volume(spared.float(), (0.3, 0.66, 0.66)))
