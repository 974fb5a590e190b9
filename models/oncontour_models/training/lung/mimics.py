"""Benign lung opacities. Planning scans have them, and few training scans do."""

import numpy as np
import torch
from torch import Tensor

from oncontour_core.imaging.geometry import Floats
from oncontour_models.training.lung.painting import (
    PaintRegion,
    make_full_paint_region,
    make_paint_region,
)
from oncontour_models.training.sampling.intensity import blur_volume
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.sampling.spatial import Crop


def add_effusion(crop: Crop, near_zyx: Floats, random_source: RandomSource) -> None:
    """Add pleural fluid, as dense as tumour, at the back of the lung of `near_zyx`."""
    meniscus_mm = random_source.uniform(20, 55) * (crop.lung_distance_mm.clamp(max=0) / 9).exp_()
    fluid = (random_source.uniform(-5, 35) + meniscus_mm - _compute_height_mm(crop)).sigmoid_()
    fluid *= (crop.compute_left_offsets_mm() > 0) == crop.is_left(near_zyx)
    _fill_lung(make_full_paint_region(crop, random_source), random_source.uniform(-5, 22), fluid)


def add_dependent_opacity(crop: Crop, _near_zyx: Floats, random_source: RandomSource) -> None:
    """Make the lowest part of the lung denser, as in free breathing."""
    region = make_full_paint_region(crop, random_source)
    strength = (
        random_source.uniform(0.6, 2.5)
        * (_compute_height_mm(crop).relu_() / -random_source.uniform(15, 60)).exp_()
    )
    region.increase_density(strength * (1 + 0.3 * region.draw_noise(12)))


def add_infiltrate(crop: Crop, near_zyx: Floats, random_source: RandomSource) -> None:
    """Add a mottled opacity with no edge, such as the pneumonitis beyond a tumour."""
    radii_mm = random_source.rng.uniform(18, 55, 3)
    if region := _draw_region_near(crop, near_zyx, 1.4 * radii_mm.max(), random_source):
        strength = (
            7 * (0.9 - region.project_offsets(np.diag(1 / radii_mm)).norm(dim=-1))
            + region.draw_noise(20)
        ).sigmoid_()
        mottle = (
            random_source.uniform(0.3, 0.8) * region.draw_noise(random_source.rng.uniform(4, 9, 3))
        ).exp_()
        region.increase_density(random_source.uniform(0.8, 3.2) * strength * mottle)


def add_scar(crop: Crop, near_zyx: Floats, random_source: RandomSource) -> None:
    """Add a thin, bent sheet or strand, as in plate atelectasis and old infection."""
    radii_mm = np.array(
        [random_source.uniform(20, 55), random_source.uniform(4, 30), random_source.uniform(1, 3.5)]
    )
    if region := _draw_region_near(crop, near_zyx, radii_mm[0] + 8, random_source):
        offsets = region.project_offsets(random_source.draw_rotation() / radii_mm)
        offsets[..., 2] += region.draw_noise(25) * (3 / float(radii_mm[2]))
        depth = 1 - offsets.norm(dim=-1) + 0.25 * region.draw_noise(7)
        _fill_lung(region, random_source.uniform(-150, 30), (5 * depth).sigmoid_())


def add_pleural_thickening(crop: Crop, near_zyx: Floats, random_source: RandomSource) -> None:
    """Add an irregular layer on the chest wall, such as an apical cap."""
    extent_mm = random_source.uniform(25, 70)
    if region := _draw_region_near(crop, near_zyx, extent_mm, random_source):
        fading = (1 - (region.offsets_mm.norm(dim=-1) / extent_mm).square_()).relu_()
        rind_mm = fading * (
            random_source.uniform(4, 11) + random_source.uniform(0.5, 3) * region.draw_noise(8)
        )
        _fill_lung(
            region,
            random_source.uniform(0, 45),
            (1.5 * (rind_mm + region.lung_distance_mm - 3)).sigmoid_() * (fading > 0),
        )


def add_collapse(
    crop: Crop, tip_zyx: Floats, random_source: RandomSource, *, tumour_mm: float = 12
) -> None:
    """Add an airless wedge from a blocked bronchus at `tip_zyx` to the pleura.

    Its sides are flat or concave, where a tumour's are convex.
    """
    extent_mm = random_source.uniform(70, 130)
    if (region := make_paint_region(crop, tip_zyx, extent_mm, random_source)) is None:
        return
    left = crop.is_left(tip_zyx)
    outwards = np.array([0, 0, np.sign(crop.transform.matrix[2, 2]) * (1 if left else -1)])
    axis = 1.3 * random_source.draw_direction() + 0.7 * outwards
    axis /= np.linalg.norm(axis)
    across = np.cross(axis, random_source.draw_direction())
    across /= np.linalg.norm(across)
    along, first, second = region.project_offsets(
        np.column_stack([axis, across, np.cross(axis, across)])
    ).unbind(-1)
    run = along.relu()
    spread_mm = (
        random_source.uniform(0.1, 0.4) * run + random_source.uniform(0, 0.004) * run.square()
    )
    half_width_mm = tumour_mm * random_source.uniform(0.25, 0.65) + spread_mm
    depth_mm = torch.minimum(
        half_width_mm - first.abs(), random_source.uniform(1.2, 3) * half_width_mm - second.abs()
    )
    depth_mm = torch.minimum(
        depth_mm + 2 * region.draw_noise(25),
        torch.minimum(along, extent_mm - region.offsets_mm.norm(dim=-1)),
    )
    is_same_side = (crop.compute_left_offsets_mm()[region.box] > 0) == left
    if random_source.bernoulli(0.5):
        region.increase_density(
            random_source.uniform(1, 4)
            * (depth_mm / 3 + region.draw_noise(8) + 1).sigmoid_()
            * is_same_side
        )
        depth_mm += random_source.uniform(0, 6) * (region.draw_noise(9) - 0.7)
    hu = random_source.uniform(10, 70) - random_source.uniform(-300, 800) * region.draw_bronchi()
    _fill_lung(region, hu.clamp_(max=70), depth_mm.sigmoid_() * is_same_side)


def add_consolidation(crop: Crop, centre_zyx: Floats, random_source: RandomSource) -> None:
    """Add pneumonia: patchy airless lung with open bronchi, fading into ground glass."""
    radii_mm = random_source.rng.uniform(22, 70, 3)
    if (region := make_paint_region(crop, centre_zyx, 1.3 * radii_mm.max(), random_source)) is None:
        return
    towards_pleura = (
        random_source.uniform(0, 0.5) * (region.lung_distance_mm.clamp(max=0) / 18).exp_()
    )
    depth = (
        0.8
        + towards_pleura
        - region.project_offsets(random_source.draw_rotation() / radii_mm).norm(dim=-1)
    )
    depth += 0.2 * region.draw_noise(28) + random_source.uniform(0.1, 0.22) * region.draw_noise(
        random_source.uniform(4, 8)
    )
    region.increase_density(random_source.uniform(1.5, 4) * (6 * depth + 0.9).sigmoid_())
    bronchi = torch.maximum(region.draw_bronchi(), region.draw_bronchi())
    hu = random_source.uniform(0, 50) - random_source.uniform(350, 1100) * bronchi
    _fill_lung(region, hu, (random_source.uniform(5, 14) * (depth - 0.2)).sigmoid_())


def add_lobar_collapse(
    crop: Crop, tip_zyx: Floats, random_source: RandomSource, *, tumour_mm: float
) -> None:
    """Add airless lung, bounded by a fissure, distal to a tumour of radius `tumour_mm`."""
    if (region := make_paint_region(crop, tip_zyx, 200, random_source)) is None:
        return
    normal = random_source.draw_direction() * (1.5, 1, 0.4)
    height_mm = region.project_offsets(normal / np.linalg.norm(normal))
    curvature_mm = random_source.uniform(0, 0.006) * (
        region.offsets_mm.square().sum(-1) - height_mm**2
    )
    depth_mm = height_mm - curvature_mm - tumour_mm * random_source.uniform(-0.4, 0.5)
    depth_mm = torch.minimum(
        depth_mm + 3 * region.draw_noise(45), random_source.uniform(35, 90) - height_mm
    )
    is_same_side = (crop.compute_left_offsets_mm()[region.box] > 0) == crop.is_left(tip_zyx)
    hu = random_source.uniform(0, 80) + random_source.uniform(-400, 160) * region.draw_bronchi()
    _fill_lung(region, hu, depth_mm.sigmoid_() * is_same_side)


def add_lymph_node(crop: Crop, random_source: RandomSource) -> Tensor:
    """Paint an enlarged node into mediastinal fat, if the crop has any, and return its mask."""
    region, hu = (
        make_full_paint_region(crop, random_source),
        blur_volume(crop.values, (0.4, 0.66, 0.66)),
    )
    is_fat = ((hu + 65).abs() < 75) & ((crop.lung_distance_mm - 14).abs() < 12)
    is_central = ((_compute_height_mm(crop) - 100).abs() < 40) & (
        crop.compute_left_offsets_mm().abs() < 35
    )
    radius_mm = random_source.uniform(6, 19)
    depth_mm = radius_mm - region.measure_ellipsoid_mm(region.draw_offsets_mm(is_fat & is_central))
    depth_mm.add_(region.draw_noise(radius_mm), alpha=0.12 * radius_mm)
    weight = depth_mm.sigmoid_() * blur_volume(
        ((hu > -500) & (hu < 110)).float(), (0.4, 0.66, 0.66)
    )
    region.blend_tissue(random_source.uniform(20, 65), weight)
    return (2 * weight - 0.3).clamp_(0, 1)


def _fill_lung(region: PaintRegion, hu: Tensor | float, weight: Tensor) -> None:
    free = (
        (1 - region.crop.label[region.box])
        * (region.hu < 60)
        * (3 - region.lung_distance_mm).sigmoid_()
    )
    region.blend_tissue(hu, weight * free)


def _draw_region_near(
    crop: Crop, near_zyx: Floats, extent_mm: float, random_source: RandomSource
) -> PaintRegion | None:
    centre = near_zyx + random_source.rng.normal(0, 20, 3) / crop.spacing_zyx_mm
    return make_paint_region(crop, centre, extent_mm, random_source)


def _compute_height_mm(crop: Crop) -> Tensor:
    """Each voxel's height above the posterior edge of the lungs."""
    case = crop.transform.case
    return (case.posterior_lung_row - crop.index_zyx[1]) * case.spacing_zyx_mm[1]
