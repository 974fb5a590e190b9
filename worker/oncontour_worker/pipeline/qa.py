"""QA checks on each lesion and on the whole scan."""

from collections.abc import Iterator

from oncontour_core.imaging.geometry import Floats, Image, Mask, compute_bounding_box
from oncontour_core.report import Dropped, Lesion, Reason
from oncontour_models.bundles.manifest import Task
from oncontour_models.inference.anatomy import Anatomy
from oncontour_models.inference.postprocessing import Finding

PLAUSIBLE_VOLUME_RANGE_CC = (1.0, 1000.0)
LESION_COUNT_THRESHOLD = 3
DROPPED_VOLUME_THRESHOLD_CC = 5.0

_METAL_HU = 2900  # above any bone, but reached by contrast in the vein that it is injected into
_NEAR_METAL_MARGIN_MM = 30
_MIN_NEAR_METAL_CC = 0.01
_STREAK_SLAB_MARGIN_MM = 10
_MIN_DISTANT_METAL_CC = 1.0


def check_lesion(
    number: int, lesion: Lesion, finding: Finding, scan: Image, task: Task
) -> Iterator[Reason]:
    """Yield the QA reasons for one lesion, whose `number` in the report counts from 1."""
    mask = finding.mask
    title = f"Lesion {number} ({lesion.side}, {lesion.volume_cc:g} cc)"
    if _touches_edge(mask, scan):
        message = f"{title} reaches the edge of the scan, and may go on beyond it."
        yield Reason(code="touches_edge", message=message, lesion=number)
    if not PLAUSIBLE_VOLUME_RANGE_CC[0] <= lesion.volume_cc <= PLAUSIBLE_VOLUME_RANGE_CC[1]:
        message = (
            f"{title} is outside the usual "
            f"{PLAUSIBLE_VOLUME_RANGE_CC[0]:g} to {PLAUSIBLE_VOLUME_RANGE_CC[1]:g} cc."
        )
        yield Reason(code="implausible_volume", message=message, lesion=number)
    if lesion.confidence < task.get_clean_up(finding.structure).review_threshold:
        message = f"{title} has a low confidence ({lesion.confidence:.2f}). Check its extent."
        yield Reason(code="low_confidence", message=message, lesion=number)
    if task.modality == "CT" and _is_in_metal_streaks(mask, scan):
        message = (
            f"{title} has metal or dense contrast beside it or level with it. Streaks may move "
            "its edge."
        )
        yield Reason(code="metal", message=message, lesion=number)


def check_scan(
    scan: Image, anatomy: Anatomy, *, lesion_count: int, dropped: list[Dropped], is_lossy: bool
) -> Iterator[Reason]:
    """Yield the QA reasons that apply to every lesion, or to finding none."""
    yield from anatomy.check_coverage(scan.grid)
    if lesion_count > LESION_COUNT_THRESHOLD:
        message = f"{lesion_count} separate lesions were drawn. Some are likely to be false."
        yield Reason(code="many_lesions", message=message)
    if large := [
        candidate for candidate in dropped if candidate.volume_cc >= DROPPED_VOLUME_THRESHOLD_CC
    ]:
        message = (
            f"A region of {large[0].volume_cc:g} cc ({large[0].side}, z = "
            f"{large[0].centre_mm[2]:g} mm) was left out because {large[0].reason}."
        )
        yield Reason(code="large_candidate_dropped", message=message)
    if is_lossy:
        message = "The images have been through lossy compression, which alters Hounsfield units."
        yield Reason(code="lossy_compression", message=message)
    if not lesion_count and (extent_mm := anatomy.compute_artefact_extent_mm()) is not None:
        metal_cc = _measure_metal_cc(scan, extent_mm)
        if metal_cc >= _MIN_DISTANT_METAL_CC:
            message = (
                f"There is {metal_cc:.1f} cc of metal or dense contrast. Streaks may hide a tumour."
            )
            yield Reason(code="metal", message=message)


def _touches_edge(mask: Mask, scan: Image) -> bool:
    box = scan.grid.locate_crop(mask.grid.crop(compute_bounding_box(mask.voxels)))
    sides = zip(box, scan.grid.shape_zyx, strict=True)
    return any(side.start == 0 or side.stop == size for side, size in sides)


def _is_in_metal_streaks(mask: Mask, scan: Image) -> bool:
    """Streaks run in the plane of the gantry, so metal far above or below a lesion spares it."""
    heights_mm = mask.compute_extent_mm(margin_mm=_STREAK_SLAB_MARGIN_MM)[:, 2]
    slab_mm = scan.grid.compute_corners_mm()
    slab_mm[:, 2] = slab_mm[:, 2].clip(heights_mm.min(), heights_mm.max())
    return (
        _measure_metal_cc(scan, mask.compute_extent_mm(margin_mm=_NEAR_METAL_MARGIN_MM))
        >= _MIN_NEAR_METAL_CC
        or _measure_metal_cc(scan, slab_mm) >= _MIN_DISTANT_METAL_CC
    )


def _measure_metal_cc(scan: Image, corners_mm: Floats) -> float:
    cropped = scan.crop(scan.grid.compute_enclosing_box(corners_mm))
    return Mask(cropped.voxels >= _METAL_HU, cropped.grid).volume_cc
