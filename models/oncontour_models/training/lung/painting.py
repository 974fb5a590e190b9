"""The part of a crop around a point, and the ways to paint tissue into it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from oncontour_core.imaging.geometry import Box, Floats, make_box
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.sampling.spatial import Crop

_DENSEST_AERATED_HU = -120


@dataclass(eq=False)
class PaintRegion:
    """A `box` of a crop around the index `centre_zyx`. Its methods change the crop in place."""

    crop: Crop
    box: Box
    centre_zyx: Floats
    random_source: RandomSource

    @property
    def hu(self) -> Tensor:
        return self.crop.values[self.box]

    @property
    def lung_distance_mm(self) -> Tensor:
        return self.crop.lung_distance_mm[self.box]

    @cached_property
    def offsets_mm(self) -> Tensor:
        """(z, y, x, 3): from the centre."""
        axes = [
            (torch.arange(side.start, side.stop, device=self.random_source.device) - float(centre))
            * float(step)
            for side, centre, step in zip(
                self.box, self.centre_zyx, self.crop.spacing_zyx_mm, strict=True
            )
        ]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)

    def project_offsets(self, vectors: Floats) -> Tensor:
        """Return the offsets times a vector, or times a matrix of column vectors."""
        return self.offsets_mm @ self.random_source.to_tensor(vectors)

    def draw_offsets_mm(self, allowed: Tensor) -> Tensor:
        """(z, y, x, 3): offsets from a random voxel of the mask `allowed`. If the mask is empty,
        every offset is far. The voxel is chosen on the device, so nothing is read back."""
        score, index = (
            (self.random_source.draw_uniform_tensor(*allowed.shape) * allowed).flatten().max(dim=0)
        )
        origin = self.offsets_mm.flatten(0, 2).index_select(0, index[None])
        return self.offsets_mm - (origin + 1e4 * (score == 0))

    def measure_ellipsoid_mm(self, offsets_mm: Tensor) -> Tensor:
        """(z, y, x): the length of each offset, stretched along three random axes."""
        axes = self.random_source.draw_rotation() / self.random_source.rng.uniform(0.7, 1.4, 3)
        lengths: Tensor = (offsets_mm @ self.random_source.to_tensor(axes)).norm(dim=-1)
        return lengths

    def draw_noise(self, scale_mm: float | Floats) -> Tensor:
        """Return smooth noise over the box, correlated over `scale_mm`."""
        return self.random_source.draw_smooth_noise(
            self.hu.shape, scale_mm / self.crop.spacing_zyx_mm
        )

    def blend_tissue(self, hu: Tensor | float, weight: Tensor) -> None:
        """Blend towards `hu` by `weight`, with the case's noise level so that textures match."""
        size = self.crop.transform.case.noise * self.random_source.uniform(0.5, 1.2)
        texture = self.random_source.draw_smooth_noise(
            weight.shape, (1, *[self.random_source.uniform(1, 1.6)] * 2)
        )
        self.hu.lerp_(texture.mul_(size).add_(hu), weight)

    def increase_density(self, strength: Tensor) -> None:
        """Scale the density of aerated lung by 1 + `strength`, which keeps its vessel pattern."""
        hu = self.hu
        denser = hu + (hu + 1000).clamp_(min=120) * strength * (self.lung_distance_mm < 3)
        torch.maximum(hu, denser.clamp_(max=_DENSEST_AERATED_HU), out=hu)

    def draw_bronchi(self) -> Tensor:
        """Return thin winding tubes, from 0 to 1: where two smooth fields are both near zero."""
        squares = self.draw_noise(16).square_() + self.draw_noise(16).square_()
        return squares.mul_(-1 / self.random_source.uniform(0.08, 0.16) ** 2).exp_()

    def add_to_label(self, inside: Tensor) -> None:
        """Join `inside`, from 0 to 1, to the crop's label."""
        label = self.crop.label[self.box]
        torch.maximum(label, inside.to(label.dtype), out=label)


def make_paint_region(
    crop: Crop, centre_zyx: Floats, extent_mm: float, random_source: RandomSource
) -> PaintRegion | None:
    """Return the box within `extent_mm` of `centre_zyx`; None if it is outside the crop."""
    extent, shape = extent_mm / crop.spacing_zyx_mm, crop.transform.shape_zyx
    starts, stops = (
        np.floor(centre_zyx - extent).clip(0, shape),
        np.ceil(centre_zyx + extent).clip(0, shape),
    )
    return (
        PaintRegion(crop, make_box(starts, stops), centre_zyx, random_source)
        if all(starts < stops)
        else None
    )


def make_full_paint_region(crop: Crop, random_source: RandomSource) -> PaintRegion:
    """Return a region that covers all of `crop`."""
    return PaintRegion(
        crop, make_box((0, 0, 0), crop.transform.shape_zyx), np.zeros(3), random_source
    )
