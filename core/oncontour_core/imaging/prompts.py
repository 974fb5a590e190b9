"""Prompts: what a user states about the position of a lesion, in patient coordinates.

A `LocationPrompt` selects one lesion ("only this one"). The other kinds state which voxels are
inside or outside it. All are immutable, compare by value and serialise as JSON.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, TypeAdapter

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.contours import fill_outlines, trace_outlines
from oncontour_core.imaging.geometry import Box, Floats, Grid, Mask, compute_unit_normal

POINT_RADIUS_MM = 4.0
"""A point prompt is rasterised as a ball of this radius."""

_MAX_DISTANCE_FROM_ORIGIN_MM = 1e5
_MAX_FLAT_SIDE_MM = 6.5
_MAX_FLAT_SIDE_RATIO = 0.35  # of the box's second shortest side
_HALF_SLICE_MM = 1.5

Point = tuple[float, float, float]
Voxels = NDArray[np.bool_]


@dataclass(frozen=True)
class LocationPrompt:
    """Segment only the lesion at this point or in this box, as `near` and `AI_HINT` ask.

    A point is a box whose corners are equal.
    """

    low_mm: Point
    high_mm: Point
    kind: Literal["location"] = field(default="location", kw_only=True, repr=False)

    @classmethod
    def from_points(cls, points_mm: Floats) -> Self:
        """Return the axis-aligned bounding box of (n, 3) points."""
        return cls(_to_point(points_mm.min(axis=0)), _to_point(points_mm.max(axis=0)))

    def __str__(self) -> str:
        corners = [self.low_mm] if self.is_point else [self.low_mm, self.high_mm]
        return ":".join(",".join(f"{mm:g}" for mm in corner) for corner in corners)

    @property
    def is_point(self) -> bool:
        """Whether the box has zero size."""
        return self.low_mm == self.high_mm

    def compute_corners_mm(self, *, margin_mm: float = 0) -> Floats:
        """Return the (8, 3) corners of the box, expanded by `margin_mm` on every side."""
        low, high = np.subtract(self.low_mm, margin_mm), np.add(self.high_mm, margin_mm)
        return np.array(list(product(*zip(low, high, strict=True))))

    def compute_distances_mm(self, points_mm: Floats) -> Floats:
        """Return the distance of each of (..., 3) points from the box, 0 for a point inside."""
        nearest = np.clip(points_mm, self.low_mm, self.high_mm)
        return np.asarray(np.linalg.norm(points_mm - nearest, axis=-1))

    def excludes_points(self, points_mm: Floats, *, tolerance_mm: float) -> Voxels:
        """Return which of (..., 3) points lie more than `tolerance_mm` outside the box.

        A point excludes nothing. A flat box, such as an outline on one or a few slices, excludes
        only points on those slices.
        """
        if self.is_point:
            return np.zeros(points_mm.shape[:-1], bool)
        outside = self.compute_distances_mm(points_mm) > tolerance_mm
        sides_mm = np.subtract(self.high_mm, self.low_mm)
        thinnest, middle, _ = np.argsort(sides_mm)
        if sides_mm[thinnest] <= max(_MAX_FLAT_SIDE_MM, _MAX_FLAT_SIDE_RATIO * sides_mm[middle]):
            offsets_mm = points_mm[..., thinnest] - self.low_mm[thinnest] - sides_mm[thinnest] / 2
            outside &= np.abs(offsets_mm) <= sides_mm[thinnest] / 2 + _HALF_SLICE_MM
        return outside

    def check_within_scan(self, scan: Grid) -> None:
        """Raise `UnusableInput` (`prompt_outside_scan`) if the centre is outside `scan`."""
        index = scan.patient_to_index(self.compute_corners_mm().mean(axis=0))
        if (index < -0.5).any() or (index > np.array(scan.shape_zyx) - 0.5).any():
            extent = LocationPrompt.from_points(scan.compute_corners_mm().round())
            raise UnusableInput(
                f"The hint {self} lies outside the scan, which spans {extent}. Give DICOM "
                "patient coordinates in millimetres: x to the left, y to the back, z to the head.",
                code="prompt_outside_scan",
            )

    def rasterise(self, grid: Grid) -> tuple[Box, Voxels, Voxels]:
        """Return a box of `grid` and its included and excluded voxels, as a `BoxPrompt` does."""
        return BoxPrompt(self).rasterise(grid)


@dataclass(frozen=True)
class PointPrompt:
    """A position that is inside the lesion if `include`, else outside it."""

    position_mm: Point
    include: bool
    kind: Literal["point"] = field(default="point", kw_only=True, repr=False)

    @classmethod
    def from_array(cls, position_mm: ArrayLike, *, include: bool) -> Self:
        """Return the prompt at an (x, y, z) array."""
        return cls(_to_point(position_mm), include)

    def rasterise(self, grid: Grid) -> tuple[Box, Voxels, Voxels]:
        """Return a box of `grid` around the point, and its included and excluded voxels."""
        radius_mm = max(POINT_RADIUS_MM, float(np.linalg.norm(grid.spacing_zyx_mm)) / 2)
        location = LocationPrompt(self.position_mm, self.position_mm)
        box = grid.compute_enclosing_box(location.compute_corners_mm(margin_mm=radius_mm))
        ball = location.compute_distances_mm(_locate_voxels(grid, box)) <= radius_mm
        empty = np.zeros_like(ball)
        return (box, ball, empty) if self.include else (box, empty, ball)


@dataclass(frozen=True)
class BoxPrompt:
    """A box that holds the whole lesion if `include`, else none of it."""

    box: LocationPrompt
    include: bool = True
    kind: Literal["box"] = field(default="box", kw_only=True, repr=False)

    def rasterise(self, grid: Grid) -> tuple[Box, Voxels, Voxels]:
        """Return the box of all of `grid`, no included voxels, and the excluded voxels."""
        whole_grid = np.s_[:, :, :]
        points_mm = _locate_voxels(grid, whole_grid)
        tolerance_mm = grid.spacing_zyx_mm.min() / 2
        if self.include:
            excluded = self.box.excludes_points(points_mm, tolerance_mm=tolerance_mm)
        else:
            excluded = self.box.compute_distances_mm(points_mm) <= tolerance_mm
        return whole_grid, np.zeros_like(excluded), excluded


@dataclass(frozen=True)
class OutlinePrompt:
    """Closed polygons on one slice, whose geometry the fields after `outlines_mm` give.

    If `include`, they are the lesion's whole outline there, so the rest of the slice is outside
    it. Otherwise their interior is outside the lesion, and the rest of the slice is unknown.
    """

    outlines_mm: tuple[tuple[Point, ...], ...]
    origin_mm: Point
    step_y_mm: Point
    step_x_mm: Point
    shape_yx: tuple[int, int]
    include: bool = True
    kind: Literal["outline"] = field(default="outline", kw_only=True, repr=False)

    @classmethod
    def from_mask(cls, mask: Mask, *, include: bool = True) -> Self:
        """Return the outlines of `mask`, which covers one whole slice and may be empty."""
        grid = mask.grid
        outlines_mm = tuple(
            tuple(map(_to_point, grid.index_to_patient(np.insert(outline_yx, 0, 0, axis=1))))
            for outline_yx in trace_outlines(mask.voxels[0])
        )
        origin, step_y, step_x = map(
            _to_point, (grid.origins_mm[0], grid.step_y_mm, grid.step_x_mm)
        )
        return cls(outlines_mm, origin, step_y, step_x, grid.shape_yx, include)

    @cached_property
    def mask(self) -> Mask:
        """The filled outlines, on their slice."""
        step_y, step_x = np.array([self.step_y_mm, self.step_x_mm])
        steps = [compute_unit_normal(step_y, step_x), step_y, step_x]
        grid = Grid.regular((1, *self.shape_yx), self.origin_mm, steps)
        outlines_yx = [grid.patient_to_index(outline)[:, 1:] for outline in self.outlines_mm]
        return Mask(fill_outlines(outlines_yx, self.shape_yx, xor=False)[None], grid)

    def rasterise(self, grid: Grid) -> tuple[Box, Voxels, Voxels]:
        """Return a box of `grid` around the slice, and its included and excluded voxels."""
        plane = self.mask.grid
        box = grid.compute_enclosing_box(plane.compute_corners_mm())
        points_mm = _locate_voxels(grid, box)
        # Select the nearest layer of voxels. The offset breaks a tie between two layers.
        steps_mm = grid.steps_zyx_mm @ plane.normal
        heights = (points_mm - plane.origins_mm[0]) @ plane.normal / np.abs(steps_mm).max()
        on_plane = np.rint(heights + 1e-3) == 0
        inside = np.zeros_like(on_plane)
        index_yx = np.rint(plane.patient_to_index(points_mm[on_plane])[:, 1:]).astype(int)
        inside[on_plane] = self.mask.voxels[0, *index_yx.clip(0, np.subtract(plane.shape_yx, 1)).T]
        if self.include:
            return box, inside, on_plane & ~inside
        return box, np.zeros_like(inside), inside


Prompt = Annotated[
    LocationPrompt | PointPrompt | BoxPrompt | OutlinePrompt, Field(discriminator="kind")
]
Prompts = tuple[Prompt, ...]
"""Prompts in the order given. A pydantic field of this type validates and serialises them."""

_PROMPTS_ADAPTER: TypeAdapter[Prompts] = TypeAdapter(Prompts)


def encode_prompts(prompts: Sequence[Prompt]) -> list[dict[str, Any]]:
    """Return `prompts` as JSON values, which `decode_prompts` restores exactly."""
    encoded: list[dict[str, Any]] = _PROMPTS_ADAPTER.dump_python(tuple(prompts), mode="json")
    return encoded


def decode_prompts(encoded: object) -> Prompts:
    """Return the prompts in JSON values. Raises pydantic's `ValidationError` for other values."""
    return _PROMPTS_ADAPTER.validate_python(encoded)


def parse_near(near: str | Sequence[float] | None) -> tuple[LocationPrompt, ...]:
    """Return the prompts for a `near` option: `x,y,z`, `x,y,z:x,y,z` or three numbers, in mm.

    None gives no prompts. Raises `UnusableInput` (`invalid_prompt`) for any other value.
    """
    if near is None:
        return ()
    text = near if isinstance(near, str) else ",".join(map(str, near))
    try:
        # A colon separates the corners, so that a point with decimal commas is not read as a box.
        corners = [
            [float(number) for number in corner.strip(" ()[]").split(",")]
            for corner in text.replace("−", "-").split(":")
        ]
    except ValueError:
        corners = []
    if len(corners) not in (1, 2) or not all(
        len(corner) == 3 and math.hypot(*corner) < _MAX_DISTANCE_FROM_ORIGIN_MM
        for corner in corners
    ):
        raise UnusableInput(
            "A hint is a point, x,y,z, or two corners of a box, x,y,z:x,y,z. Give DICOM "
            "patient coordinates in millimetres, with a full stop before any decimals.",
            code="invalid_prompt",
        )
    return (LocationPrompt.from_points(np.array(corners)),)


def format_near(prompts: Sequence[Prompt]) -> str | None:
    """Return the JSON fields `near` and `hint`: the location to 6 significant digits, or None."""
    location = find_location(prompts)
    return str(location) if location else None


def find_location(prompts: Sequence[Prompt]) -> LocationPrompt | None:
    """Return the last `LocationPrompt` in `prompts`, or None if all lesions are to be found."""
    locations = [prompt for prompt in prompts if isinstance(prompt, LocationPrompt)]
    return locations[-1] if locations else None


def rasterise_prompts(prompts: Sequence[Prompt], grid: Grid) -> Voxels:
    """Return (2, z, y, x): the voxels of `grid` that `prompts` include, and that they exclude.

    Where prompts conflict, the later one takes precedence.
    """
    channels = np.zeros((2, *grid.shape_zyx), bool)
    for prompt in prompts:
        box, included, excluded = prompt.rasterise(grid)
        update = np.array([included, excluded])
        channels[:, *box] = update | (channels[:, *box] & ~update[::-1])
    return channels


def _locate_voxels(grid: Grid, box: Box) -> Floats:
    """Return (z, y, x, 3): the centre of each voxel in `box`, which may be empty."""
    axes = (np.arange(size)[side] for size, side in zip(grid.shape_zyx, box, strict=True))
    return grid.index_to_patient(np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1))


def _to_point(values: ArrayLike) -> Point:
    x, y, z = np.asarray(values, dtype=float).tolist()
    return x, y, z
