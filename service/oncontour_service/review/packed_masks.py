"""A region's voxels at one bit each, rasterised one slice at a time."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from oncontour_core.imaging.geometry import Box, Floats, Grid, Shape, make_box
from oncontour_core.imaging.structures.reading import RoiContours, rasterise_contours


@dataclass(frozen=True, eq=False)
class PackedMask:
    """A binary mask with one bit for each voxel."""

    bits: NDArray[np.uint8]
    """(slices, bytes): `np.packbits` of each flattened slice."""
    grid: Grid
    """A crop of the scan's grid."""
    centre_mm: Floats
    """The mean position of the voxels inside."""

    @property
    def shape(self) -> Shape:
        return self.grid.shape_zyx

    def take(self, indices: NDArray[np.intp], /) -> NDArray[np.bool_]:
        """Return the voxels at flat `indices`, as `ndarray.take` does."""
        z, offsets = np.divmod(indices, math.prod(self.grid.shape_yx))
        return np.asarray(self.bits[z, offsets >> 3] & (128 >> (offsets & 7)) != 0)

    def find_central_voxel_mm(self) -> Floats:
        """Return the position of the voxel inside the mask that is nearest to `centre_mm`."""
        plane_distances = np.abs((self.grid.origins_mm - self.centre_mm) @ self.grid.normal)
        nearest, nearest_distance = self.centre_mm, math.inf
        for z in np.argsort(plane_distances):
            if plane_distances[z] >= nearest_distance:
                break
            pixels = _unpack_bits(self.bits[z], self.grid.shape_yx)
            points = self.grid.compute_slice_points_mm(int(z))[pixels]
            distances = np.linalg.norm(points - self.centre_mm, axis=1)
            if distances.min(initial=math.inf) < nearest_distance:
                nearest, nearest_distance = points[distances.argmin()], distances.min()
        return nearest


def group_outlines_by_slice(region: RoiContours, grid: Grid) -> dict[int, list[Floats]]:
    """Return the outlines of `region`, in millimetres, by the index of their nearest slice."""
    centres = np.reshape([outline.mean(axis=0) for outline in region.outlines_mm], (-1, 3))
    groups = defaultdict(list)
    for outline, index in zip(region.outlines_mm, grid.patient_to_index(centres), strict=True):
        groups[round(index[0])].append(outline)
    return groups


def rasterise_packed(region: RoiContours, grid: Grid) -> PackedMask | None:
    """Return the voxels that `rasterise_contours` gives, or None if no voxel's centre is inside."""
    parts: list[tuple[Box, NDArray[np.uint8]]] = []
    centres, voxel_counts = [], []
    for outlines in group_outlines_by_slice(region, grid).values():
        if (mask := rasterise_contours(replace(region, outlines_mm=outlines), grid)) is None:
            continue
        box = grid.locate_crop(mask.grid)
        for z, pixels in enumerate(mask.voxels, start=box[0].start):
            if pixels.any():
                parts.append(((slice(z, z + 1), *box[1:]), np.packbits(pixels)))
        centres.append(mask.centre_mm)
        voxel_counts.append(np.count_nonzero(mask.voxels))
    if not parts:
        return None

    starts = np.array([[side.start for side in box] for box, _ in parts])
    stops = np.array([[side.stop for side in box] for box, _ in parts])
    corner = starts.min(axis=0)
    crop = grid.crop(make_box(corner, stops.max(axis=0)))
    bits = np.zeros((crop.shape_zyx[0], math.ceil(math.prod(crop.shape_yx) / 8)), np.uint8)
    for (_, part), start, stop in zip(parts, starts - corner, stops - corner, strict=True):
        pixels = np.zeros(crop.shape_yx, bool)
        target = pixels[make_box(start, stop)[1:]]
        target[:] = _unpack_bits(part, target.shape)
        bits[start[0]] |= np.packbits(pixels)
    return PackedMask(bits, crop, np.average(centres, axis=0, weights=voxel_counts))


def _unpack_bits(bits: NDArray[np.uint8], shape_yx: tuple[int, ...]) -> NDArray[np.bool_]:
    return np.unpackbits(bits, count=math.prod(shape_yx)).view(bool).reshape(shape_yx)
