"""The viewer's data other than pixels: each view's geometry, and the contours in it."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json

from oncontour_core.imaging.contours import trace_rings
from oncontour_core.imaging.geometry import Floats, Grid, Plane
from oncontour_core.imaging.structures.reading import RoiContours
from oncontour_service.review.mpr import is_native, sample_slice
from oncontour_service.review.packed_masks import (
    PackedMask,
    group_outlines_by_slice,
    rasterise_packed,
)

Vector = list[float]
Outlines = dict[int, list[list[float]]]
OverlayKind = Literal["result", "approved"]

MAX_OUTLINE_BYTES = 2**26
"""Of JSON, for all regions in one view. A fragmented region could otherwise give gigabytes."""

_SliceOutlines = Iterator[tuple[int, list[Floats]]]


class View(BaseModel):
    """Pixel (row, column) of slice n is at `origins_mm[n] + row * down_mm + column * across_mm`."""

    rows: int
    columns: int
    origins_mm: list[Vector]
    down_mm: Vector
    across_mm: Vector

    @staticmethod
    def from_grid(view: Grid) -> "View":
        """Return the JSON form of a view's grid."""
        return View(
            rows=view.shape_yx[0],
            columns=view.shape_yx[1],
            origins_mm=view.origins_mm.round(3).tolist(),
            down_mm=view.step_y_mm.tolist(),
            across_mm=view.step_x_mm.tolist(),
        )


class Overlay(BaseModel):
    """One ROI's outlines in all views."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    name: str
    kind: OverlayKind
    focus_mm: Vector
    """The voxel inside the region that is nearest to its centre."""
    outlines: dict[Plane, Outlines]
    """By slice, closed lines as column, row, column, row and so on."""
    omitted_planes: list[Plane]
    """Views in which the region has too many points to be shown. Its outlines there are empty."""


class Views(BaseModel):
    """A job's view geometry and overlays."""

    views: dict[Plane, View]
    overlays: list[Overlay]


def write_views(
    file: BinaryIO,
    regions: Iterable[tuple[OverlayKind, RoiContours]],
    grid: Grid,
    views: dict[Plane, Grid],
    *,
    max_outline_bytes: int = MAX_OUTLINE_BYTES,
) -> None:
    """Write `Views` as JSON to a seekable `file`, with one slice's outlines in memory at a time.

    On the scan's own slices the outlines are the structure set's points. In the other views they
    are cuts through the enclosed voxels. A region that encloses no voxel of `grid` is left out.
    """
    remaining_bytes = dict.fromkeys(views, max_outline_bytes)
    geometry = {plane: View.from_grid(view) for plane, view in views.items()}
    file.write(b'{"views":%b,"overlays":[' % to_json(geometry))
    separator = b""
    for kind, region in regions:
        if (mask := rasterise_packed(region, grid)) is None:
            continue
        focus_mm = mask.find_central_voxel_mm().tolist()
        fields = map(to_json, (region.name, kind, focus_mm))
        file.write(b'%b{"name":%b,"kind":%b,"focus_mm":%b,"outlines":{' % (separator, *fields))
        omitted_planes = []
        for index, (plane, view) in enumerate(views.items()):
            file.write(b"%b%b:{" % (b"," if index else b"", to_json(plane)))
            if is_native(view, grid):
                outlines = _project_outlines(region, view)
            else:
                outlines = _trace_cross_sections(mask, grid, view)
            if (size := _write_outlines(file, outlines, remaining_bytes[plane])) is None:
                omitted_planes.append(plane)
            else:
                remaining_bytes[plane] -= size
            file.write(b"}")
        file.write(b'},"omitted_planes":%b}' % to_json(omitted_planes))
        separator = b","
    file.write(b"]}")


def _write_outlines(file: BinaryIO, outlines: _SliceOutlines, max_bytes: int) -> int | None:
    """Write the members of `Outlines` and return their size, or past `max_bytes` write nothing."""
    start = file.tell()
    for index, (slice_index, rings) in enumerate(outlines):
        file.write(b'%b"%d":[' % (b"," if index else b"", slice_index))
        file.write(b",".join(to_json(ring[:, ::-1].round(2).ravel().tolist()) for ring in rings))
        file.write(b"]")
        if file.tell() - start > max_bytes:
            file.truncate(file.seek(start))
            return None
    return file.tell() - start


def _project_outlines(region: RoiContours, view: Grid) -> _SliceOutlines:
    for slice_index, outlines in group_outlines_by_slice(region, view).items():
        points_yx = view.patient_to_index(np.concatenate(outlines))[:, 1:]
        yield (
            slice_index,
            np.split(points_yx, np.cumsum([len(outline) for outline in outlines[:-1]], dtype=int)),
        )


def _trace_cross_sections(mask: PackedMask, grid: Grid, view: Grid) -> _SliceOutlines:
    start = tuple(side.start for side in grid.locate_crop(mask.grid))
    box = view.compute_enclosing_box(mask.grid.compute_corners_mm(), margin=4)
    crop, corner = view.crop(box), (box[1].start, box[2].start)
    for slice_index in range(crop.shape_zyx[0]):
        pixels = sample_slice(mask, grid, crop, slice_index, fill_value=0, start_zyx=start)
        if rings := [ring + corner for component in trace_rings(pixels) for ring in component]:
            yield box[0].start + slice_index, rings
