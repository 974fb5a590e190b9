"""A PNG of regions on their scan: an axial, a coronal and a sagittal view through each."""

import io

import numpy as np
from PIL import Image as Bitmap
from PIL import ImageDraw, ImageFont

from oncontour_core.imaging.contours import trace_rings
from oncontour_core.imaging.geometry import Floats, Grid, Image, Mask, is_box_empty
from oncontour_core.imaging.resampling import resample_mask, sample_at_points
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import COLOURS

_PANEL_PIXELS = 480
_PIXEL_MM = 0.85
_CAPTION_PIXELS = 34
_MAX_ROWS = 4
_CT_DISPLAY_RANGE_HU = (-1000, 400)
_CT_DETECTION_HU = -500  # only air in a CT is this low
_VIEWS = (  # the directions down and across the screen, and the letters left, right and above
    ((0, 1, 0), (1, 0, 0), "RLA"),
    ((0, 0, -1), (1, 0, 0), "RLH"),
    ((0, 0, -1), (0, 1, 0), "APH"),
)


def encode_preview(scan: Image, rois: list[Roi]) -> bytes:
    """Return a PNG with a row for each of the first four `rois`.

    The views pass through an ROI's centre, or through the scan's centre if the ROI is empty.
    """
    shown = rois[:_MAX_ROWS]
    bitmap = Bitmap.new(
        "RGB", (len(_VIEWS) * _PANEL_PIXELS, len(shown) * (_PANEL_PIXELS + _CAPTION_PIXELS))
    )
    draw = ImageDraw.Draw(bitmap)
    font = ImageFont.load_default(size=17)
    scan_centre_mm = scan.grid.compute_corners_mm().mean(axis=0)
    low, high = np.percentile(scan.voxels[:: len(scan.voxels) // 64 + 1, ::4, ::4], (0, 99.5))
    display_range = (
        _CT_DISPLAY_RANGE_HU if low < _CT_DETECTION_HU else (float(low), max(high, low + 1))
    )
    for row, roi in enumerate(shown):
        top = row * (_PANEL_PIXELS + _CAPTION_PIXELS)
        point_mm = roi.mask.centre_mm if roi.mask else scan_centre_mm
        draw.text((10, top + 8), f"{roi.name}   {roi.description}", COLOURS[row], font)
        for column, (down, across, letters) in enumerate(_VIEWS):
            view = _make_view_grid(
                np.array(down, float), np.array(across, float), point_mm, scan_centre_mm
            )
            panel = _render_panel(scan, rois, view, display_range)
            positions = (
                (14, _PANEL_PIXELS // 2),
                (_PANEL_PIXELS - 14, _PANEL_PIXELS // 2),
                (_PANEL_PIXELS // 2, 14),
            )
            for letter, position in zip(letters, positions, strict=True):
                ImageDraw.Draw(panel).text(
                    position, letter, "white", font, "mm", stroke_width=2, stroke_fill="black"
                )
            bitmap.paste(panel, (column * _PANEL_PIXELS, top + _CAPTION_PIXELS))
    file = io.BytesIO()
    bitmap.save(file, "PNG", compress_level=2)
    return file.getvalue()


def _make_view_grid(down: Floats, across: Floats, point_mm: Floats, scan_centre_mm: Floats) -> Grid:
    """Return a plane through `point_mm`, as near the scan's centre as keeps the point in view."""
    normal = np.cross(across, down)
    max_offset_mm = 0.3 * _PANEL_PIXELS * _PIXEL_MM * (1 - np.abs(normal))
    centre = np.clip(scan_centre_mm, point_mm - max_offset_mm, point_mm + max_offset_mm)
    origin = centre - (down + across) * _PIXEL_MM * (_PANEL_PIXELS - 1) / 2
    return Grid.regular(
        (1, _PANEL_PIXELS, _PANEL_PIXELS), origin, np.array([normal, down, across]) * _PIXEL_MM
    )


def _render_panel(
    scan: Image, rois: list[Roi], view: Grid, display_range: tuple[float, float]
) -> Bitmap.Image:
    """Draw one view. It is point-sampled, since filtering an oblique scan reads all of it."""
    values = sample_at_points(scan, view, fill_value=display_range[0])[0]
    panel = Bitmap.fromarray(np.interp(values, display_range, (0, 255)).astype(np.uint8)).convert(
        "RGB"
    )
    draw = ImageDraw.Draw(panel)
    for index, roi in enumerate(rois):
        for ring in _trace_view_rings(roi.mask, view) if roi.mask else ():
            points = np.vstack([ring, ring[:1]])[:, ::-1].ravel().tolist()
            draw.line(points, COLOURS[index % len(COLOURS)], width=2)
    return panel


def _trace_view_rings(mask: Mask, view: Grid) -> list[Floats]:
    box = view.compute_enclosing_box(
        mask.compute_extent_mm(margin_mm=mask.grid.spacing_zyx_mm.max())
    )
    if is_box_empty(box):
        return []
    regions = trace_rings(resample_mask(mask, view.crop(box)).voxels[0])
    return [ring + np.array([box[1].start, box[2].start]) for region in regions for ring in region]
