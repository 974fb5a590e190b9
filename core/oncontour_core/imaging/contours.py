"""Conversion between the pixels of a slice and closed polygons of (y, x) fractional indices."""

import contourpy
import numpy as np
from numpy.typing import NDArray

from oncontour_core.imaging.geometry import Floats

Pixels = NDArray[np.bool_]


def trace_rings(pixels: Pixels) -> list[list[Floats]]:
    """Return each region's outer ring and then its holes, traced halfway between pixel centres."""
    if not pixels.any():
        return []
    generator = contourpy.contour_generator(z=np.pad(pixels, 1), fill_type="OuterOffset")
    points, offsets = generator.filled(0.5, 2)  # type: ignore[misc]
    return [
        [ring[:-1, ::-1] - 1 for ring in np.split(np.asarray(region), np.asarray(starts)[1:-1])]
        for region, starts in zip(points, offsets, strict=True)
    ]


def trace_outlines(pixels: Pixels) -> list[Floats]:
    """Return one polygon for each region, with its holes joined as keyholes (PS3.3 C.8.8.6.3)."""
    return [
        _remove_collinear_points(_join_holes(outer, holes)) for outer, *holes in trace_rings(pixels)
    ]


def fill_outlines(outlines: list[Floats], shape_yx: tuple[int, int], *, xor: bool) -> Pixels:
    """Return the pixels whose centres are inside `outlines`. A nested outline is a hole.

    Outlines that partly overlap are united, unless `xor` is set.
    """
    pixels = np.zeros(shape_yx, bool)
    filled = [region for outline in outlines if (region := _fill_bounding_box(outline, shape_yx))]
    filled.sort(key=lambda region: -np.count_nonzero(region[1]))
    boxes = np.array([box for box, _ in filled]).reshape(-1, 4)
    for index, ((top, left, bottom, right), inside) in enumerate(filled):
        is_enclosing = (boxes[:index] * (1, 1, -1, -1) <= (top, left, -bottom, -right)).all(axis=1)
        containers = [
            outer
            for (y, x, _, _), outer in (filled[other] for other in np.flatnonzero(is_enclosing))
            if outer[top - y : bottom - y, left - x : right - x][inside].all()
        ]
        window = pixels[top:bottom, left:right]
        if not xor and not containers:
            window |= inside
        elif xor or not any(np.array_equal(outer, inside) for outer in containers):
            window ^= inside
    return pixels


def _fill_bounding_box(ring: Floats, shape_yx: tuple[int, int]) -> tuple[list[int], Pixels] | None:
    """Return the bounding box (top, left, bottom, right) and its pixels; None if there are none."""
    low, high = np.clip(np.ceil([ring.min(axis=0), ring.max(axis=0)]), 0, shape_yx).astype(int)
    inside = _fill_even_odd(ring - low, tuple(high - low))
    if not inside.any():
        return None
    (top, bottom), (left, right) = (np.flatnonzero(inside.any(axis))[[0, -1]] for axis in (1, 0))
    box = [low[0] + top, low[1] + left, low[0] + bottom + 1, low[1] + right + 1]
    return box, inside[top : bottom + 1, left : right + 1]


def _join_holes(outer: Floats, holes: list[Floats]) -> Floats:
    """Each hole is joined to what lies to its left, by a channel of no width.

    The channel runs between two rows of pixels, so it covers no pixel's centre. Outlines cross
    such a line only at their points, and going from left to right leaves no hole in the way.
    """
    if holes:
        outer, *holes = map(_insert_midpoints, [outer, *holes])
    for hole in sorted(map(_start_at_leftmost, holes), key=lambda ring: ring[0, 1]):
        y, x = hole[0]
        reachable = (outer[:, 0] == y) & (outer[:, 1] < x)
        join_index = int(np.where(reachable, outer[:, 1], -np.inf).argmax())
        outer = np.concatenate([outer[: join_index + 1], hole, hole[:1], outer[join_index:]])
    return outer


def _insert_midpoints(ring: Floats) -> Floats:
    """Add each edge's midpoint, since a vertical edge has no vertex between two rows."""
    return np.stack([ring, (ring + np.roll(ring, -1, axis=0)) / 2], axis=1).reshape(-1, 2)


def _start_at_leftmost(ring: Floats) -> Floats:
    between_rows = ring[:, 0] % 1 == 0.5
    return np.roll(ring, -np.where(between_rows, ring[:, 1], np.inf).argmin(), axis=0)


def _remove_collinear_points(ring: Floats) -> Floats:
    """Drop each vertex that lies on the segment between its neighbours."""
    before, after = ring - np.roll(ring, 1, axis=0), np.roll(ring, -1, axis=0) - ring
    turns = before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]
    return np.asarray(ring[turns | ((before * after).sum(axis=1) < 0)])


def _fill_even_odd(ring: Floats, shape_yx: tuple[int, int]) -> Pixels:
    """The even-odd rule: each edge flips all pixels to the right of where it crosses a row."""
    rows, columns = shape_yx
    start, end = ring, np.roll(ring, -1, axis=0)
    low, high = np.sort(np.clip(np.ceil([start[:, 0], end[:, 0]]), 0, rows), axis=0).astype(int)
    counts = high - low
    edge = np.repeat(np.arange(len(ring)), counts)
    y = low[edge] + np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
    (y0, x0), (y1, x1) = start[edge].T, end[edge].T
    x = np.clip(np.ceil(x0 + (y - y0) * (x1 - x0) / (y1 - y0)), 0, columns).astype(int)
    flips = np.zeros((rows, columns + 1), bool)
    np.logical_xor.at(flips, (y, x), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :-1]
