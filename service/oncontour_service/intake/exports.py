"""Whether newly received images continue an earlier export of their series, or replace it."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.completeness import DEPTH_TOLERANCE_MM, SlicePosition
from oncontour_core.imaging.dicom.files import DicomFile, read_header, translate_parse_errors
from oncontour_core.imaging.dicom.frames import Frame, ImagePlane, read_frames
from oncontour_core.imaging.dicom.parser import get_value
from oncontour_core.imaging.dicom.sources import SourceFile
from oncontour_service.intake.instances import get_uid_hash
from oncontour_service.intake.series_keys import SeriesOwner

_MIN_RESENT_FRACTION = 0.9
_MAX_BYTES_PER_PIXEL = 4
_MAX_LOCALISERS = 3


@dataclass(frozen=True, eq=False, repr=False)
class StoredImage:
    """The header values of a received file that decide which export it belongs to."""

    path: Path
    owner: SeriesOwner = field(default_factory=SeriesOwner)
    frame_of_reference_uid: str = ""
    positions: tuple[SlicePosition, ...] = ()
    """Empty if the header is damaged."""
    plane: ImagePlane | None = None
    """Of its first frame."""

    @property
    def uid_hash(self) -> str:
        """Of its SOP Instance UID."""
        return get_uid_hash(self.path.name)


@dataclass(frozen=True)
class ExportMerge:
    """How received images combine with an earlier job's."""

    reused_images: Sequence[StoredImage] = ()
    """The earlier images that the new job keeps."""
    is_partial: bool = False
    """The received images are only part of a new export."""


def read_image(path: Path) -> StoredImage:
    """Read the header at `path`. Damage is left for the pipeline to report."""
    image = StoredImage(path)
    with suppress(UnusableInput), translate_parse_errors(path.name):
        file = _read_file(path)
        owner = SeriesOwner.from_header(file.header)
        image = StoredImage(path, owner, str(get_value(file.header, "FrameOfReferenceUID") or ""))
        frames = read_frames(file)
        positions = tuple(map(SlicePosition.from_frame, frames))
        image = replace(image, positions=positions, plane=frames[0].plane)
    return image


def list_positions(images: Iterable[StoredImage]) -> list[SlicePosition]:
    """Return the position of every slice in `images`."""
    return [position for image in images for position in image.positions]


def merge_exports(
    received: Sequence[StoredImage], earlier: Sequence[StoredImage], *, was_refused: bool
) -> ExportMerge:
    """Decide which `earlier` images join the `received` ones, so that no two exports are spliced.

    `was_refused` means that the earlier images were refused for their content.
    """
    received_uids = {image.uid_hash for image in received}
    not_resent = [image for image in earlier if image.uid_hash not in received_uids]
    if not received or not not_resent:
        return ExportMerge(not_resent)
    has_new_uids_only = len(not_resent) == len(earlier)
    if has_new_uids_only and _are_localisers(received, earlier):
        return ExportMerge(earlier)
    is_spanned = _spans_earlier_range(received, earlier)
    if was_refused:  # a series that is sent again must not inherit the cause of its refusal
        is_mostly_resent = len(not_resent) <= (1 - _MIN_RESENT_FRACTION) * len(earlier)
        if is_mostly_resent or (is_spanned and not has_new_uids_only):
            return ExportMerge()
    pairs = _pair_images(earlier, received)
    remaining = [image for image in earlier if image not in pairs]
    if not remaining:
        return ExportMerge()
    if _is_other_reconstruction(received, remaining) or not all(
        _has_same_content(*pair) for pair in pairs.items()
    ):
        return ExportMerge(is_partial=not (is_spanned and has_new_uids_only))
    return ExportMerge(remaining, is_partial=any(image in pairs for image in not_resent))


def is_replaced(earlier: Sequence[StoredImage], received: Sequence[StoredImage]) -> bool:
    """Return whether `received` repeats each `earlier` image, by its UID or by its content."""
    pairs = _pair_images(earlier, received)
    return len(pairs) == len(earlier) and all(
        old.uid_hash == new.uid_hash or _has_same_content(old, new) for old, new in pairs.items()
    )


def are_parts_of_one_scan(first: Sequence[StoredImage], second: Sequence[StoredImage]) -> bool:
    """Return whether the two share a frame of reference, and no position or instance number."""
    return (
        bool(list_positions(first) and list_positions(second))
        and first[0].frame_of_reference_uid == second[0].frame_of_reference_uid
        and not _pair_images(first, second)
        and _get_instance_numbers(first).isdisjoint(_get_instance_numbers(second))
    )


def _pair_images(
    earlier: Sequence[StoredImage], received: Sequence[StoredImage]
) -> dict[StoredImage, StoredImage]:
    """Map earlier images to the received one with the same UID, or else at the same depth."""
    by_uid = {image.uid_hash: image for image in received}
    by_depth = {position.depth_mm: image for image in received for position in image.positions}
    depths_mm = [*sorted(by_depth), math.inf]
    pairs = {}
    for image in earlier:
        if image.uid_hash in by_uid:
            pairs[image] = by_uid[image.uid_hash]
        elif image.positions:
            depth_mm = image.positions[0].depth_mm
            nearest_mm = depths_mm[bisect_left(depths_mm, depth_mm - DEPTH_TOLERANCE_MM)]
            if nearest_mm <= depth_mm + DEPTH_TOLERANCE_MM:
                pairs[image] = by_depth[nearest_mm]
    return pairs


def _are_localisers(received: Sequence[StoredImage], earlier: Sequence[StoredImage]) -> bool:
    """Return whether `received` is a few images in other planes, which the reader will judge."""
    plane = earlier[len(earlier) // 2].plane
    return len(list_positions(received)) <= _MAX_LOCALISERS and all(
        plane and image.plane and not image.plane.has_same_orientation(plane) for image in received
    )


def _is_other_reconstruction(
    received: Sequence[StoredImage], remaining: Sequence[StoredImage]
) -> bool:
    """Late slices share the frame of reference, and repeat no instance number in the same range."""
    frames = {image.frame_of_reference_uid for image in (*received, *remaining)}
    if len(frames - {""}) > 1:
        return True
    new_mm, old_mm = _get_depths_mm(received), _get_depths_mm(remaining)
    if not (new_mm and old_mm) or new_mm[0] > old_mm[-1] or old_mm[0] > new_mm[-1]:
        return False
    numbers = _get_instance_numbers(remaining)
    return len(numbers) > 1 and not numbers.isdisjoint(_get_instance_numbers(received))


def _spans_earlier_range(received: Sequence[StoredImage], earlier: Sequence[StoredImage]) -> bool:
    """Return whether `received` ends less than its own step short of each end of `earlier`."""
    new_mm, old_mm = _get_depths_mm(received), _get_depths_mm(earlier)
    if len(new_mm) < 2 or not old_mm:
        return False
    tolerance_mm = float(np.median(np.diff(new_mm))) - DEPTH_TOLERANCE_MM
    return new_mm[0] - tolerance_mm <= old_mm[0] and old_mm[-1] <= new_mm[-1] + tolerance_mm


def _get_depths_mm(images: Sequence[StoredImage]) -> list[float]:
    return sorted({position.depth_mm for position in list_positions(images)})


def _get_instance_numbers(images: Sequence[StoredImage]) -> set[float | None]:
    return {position.instance_number for position in list_positions(images)} - {None}


def _has_same_content(first: StoredImage, second: StoredImage) -> bool:
    """Compare geometry and encoded pixels, since the gateway runs no decoder."""
    if first.path.name == second.path.name:
        return True
    try:
        (old_frames, old_digest), (new_frames, new_digest) = map(_read_content, (first, second))
    except UnusableInput:
        return False
    return (
        old_digest == new_digest
        and len(old_frames) == len(new_frames)
        and all(map(_has_same_layout, old_frames, new_frames))
    )


def _has_same_layout(first: Frame, second: Frame) -> bool:
    return (
        (first.shape_yx, first.rescale) == (second.shape_yx, second.rescale)
        and first.plane.has_same_orientation(second.plane)
        and first.plane.has_same_sampling(second.plane)
        and math.dist(first.plane.origin_mm, second.plane.origin_mm) <= DEPTH_TOLERANCE_MM
    )


def _read_content(image: StoredImage) -> tuple[list[Frame], bytes]:
    with translate_parse_errors(image.path.name):
        frames = read_frames(file := _read_file(image.path))
        max_bytes = len(frames) * math.prod(frames[0].shape_yx) * _MAX_BYTES_PER_PIXEL
        pixels, _ = file.read_pixel_data(min(max_bytes, image.path.stat().st_size))
        return frames, xxh3_128_digest(pixels)


def _read_file(path: Path) -> DicomFile:
    if file := read_header(SourceFile(path.name, lambda: path.open("rb"), path.read_bytes)):
        return file
    raise UnusableInput(f"{path.name} is not DICOM.", code="not_dicom")
