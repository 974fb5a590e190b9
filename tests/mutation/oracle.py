"""The oracle: whether a result of the reader is correct.

Each value that the reader returns must be the original file's or, since DICOM has no checksum, one
that the damaged file states without contradiction. A slice may be lost only from an end of the
stack, and only if the report counts its file. Every check is an `assert`.
"""

import struct
from contextlib import suppress

import numpy as np

from oncontour_core.imaging.geometry import Mask
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from tests.mutation import elements, samples
from tests.mutation.elements import get_items, get_numbers, get_text, get_value
from tests.support import scans

_IDENTITY = "PatientName PatientID PatientBirthDate StudyInstanceUID FrameOfReferenceUID"
_MACROS = "PlanePosition PlaneOrientation PixelMeasures PixelValueTransformation"
_TOLERANCE_MM = 0.05
_NO_AREA = (b"POINT", b"OPEN_PLANAR", b"OPEN_NONPLANAR")


def check_refusal(message):
    assert message.endswith("."), "the refusal is no sentence"
    for secret in (samples.ID, "berall", "19470203"):
        assert secret not in message, "the refusal names the patient"
    for jargon in ("object has no", "object is not", "NoneType", "index out of", "unhashable"):
        assert jargon not in message, "the refusal gives no cause"


def check_images(series, image, sample, damaged):
    """`damaged` holds the parsed files by name, in the sample's order.

    Returns whether any compressed pixels were damaged, and so have no expected value.
    """
    names, has_damaged_pixels = list(damaged), False
    file_indices = [names.index(frame.file.source.name) for frame in series.frames]
    assert sorted(set(file_indices)) == list(range(min(file_indices), max(file_indices) + 1)), (
        "a gap was accepted"
    )
    assert len(names) - len(set(file_indices)) == sum(series.ignored_file_counts.values()), (
        "a file went uncounted"
    )
    assert len(names) > 1 or len(file_indices) == len(sample.stored_values), "a frame was lost"
    assert (np.diff(image.grid.origins_mm @ image.grid.normal) > 0).all(), "slices out of order"
    written = _write_structure_set(series, image)
    contours = get_items(get_items(written, "ROIContourSequence")[0], "ContourSequence")
    for z, (frame, number, contour) in enumerate(
        zip(series.frames, file_indices, contours, strict=True)
    ):
        files, index = (sample.files[number], damaged[names[number]]), (frame.number or 1) - 1
        original, stated = (_Slice(file, index) for file in files)
        for keyword in _IDENTITY.split():
            stated_values = {get_text(file.body, keyword).strip(b"^=") for file in files}
            assert (
                get_text(written, keyword).strip(b"^=") in stated_values or b"" in stated_values
            ), f"wrong {keyword}"
            assert get_text(written, keyword) or not get_text(stated.file.body, keyword), (
                f"no {keyword}"
            )
        (reference,) = get_items(contour, "ContourImageSequence")
        stated_values = {get_text(file.body, "SOPInstanceUID") for file in files}
        assert get_text(reference, "ReferencedSOPInstanceUID") in stated_values, (
            "a contour names no image"
        )
        rows, columns = image.voxels.shape[1:]
        last = np.reshape(get_numbers(contour, "ContourData"), (-1, 3)).mean(axis=0)
        actual = image.grid.index_to_patient([(z, 0, 0), (z, rows - 1, columns - 1)])
        assert any(
            np.allclose([*actual, last], candidate.corners_mm[[0, 1, 1]], atol=_TOLERANCE_MM)
            for candidate in (original, stated)
            if candidate.corners_mm is not None
        ), "wrong position"
        stored_values = sample.stored_values[number + index]
        if original.stream is not None and stated.stream != original.stream:
            has_damaged_pixels |= not original.matches_pixels(
                image.voxels[z], stored_values, series.modality
            )
        else:
            assert any(
                candidate.matches_pixels(image.voxels[z], stored_values, series.modality)
                for candidate in (original, stated)
            ), "wrong values"
    return has_damaged_pixels


def check_regions(regions, summary, original, damaged):
    for region in regions:
        actual = [value.tolist() for value in region.outlines_mm]
        stated = [_list_outlines(file, region.name) for file in (original, damaged)]
        renamed = region.name not in ("Heart", "GTV", "AI_HINT")
        assert renamed or any(actual in value for value in stated), "wrong outlines"
    count = len(get_items(damaged.body, "StructureSetROISequence"))
    assert len(regions) in (3, count), "a region was lost"
    stated_values = {
        get_text(file.body, "ApprovalStatus") for file in (original, damaged) if file.is_complete
    }
    for status in ("APPROVED", "REJECTED"):
        assert (summary.approval == status) in {
            value == status.encode() for value in stated_values
        }, status


def check_hint(hint, original, damaged):
    """None is correct only if the damaged file is complete, and holds none for this series."""
    expected = []
    for file in (original, damaged):
        points = [
            np.reshape(get_numbers(contour, "ContourData") or [], (-1, 3))
            for roi in get_items(file.body, "StructureSetROISequence")
            if get_text(roi, "ROIName").upper().translate(None, b"_-.^ ") == b"AIHINT"
            and get_text(roi, "ReferencedFrameOfReferenceUID") == b"1.2.3.3"
            for contour in _list_contours(file, roi)
            if len(get_numbers(contour, "ContourData") or []) % 3 == 0
        ]
        if points and len(points := np.concatenate(points)):
            expected.append((tuple(points.min(axis=0)), tuple(points.max(axis=0))))
        elif file.is_complete:
            expected.append(None)
    assert (hint and (hint.low_mm, hint.high_mm)) in expected, "wrong hint" if hint else "hint lost"
    assert not hint or get_text(damaged.body, "PatientID") in (b"", samples.ID.encode()), (
        "hint of another patient"
    )


def _list_outlines(file, name):
    return [
        [
            np.reshape(points, (-1, 3)).tolist()
            for contour in _list_contours(file, roi)
            if get_text(contour, "ContourGeometricType") not in _NO_AREA
            and len(points := get_numbers(contour, "ContourData") or []) >= 9
            and len(points) % 3 == 0
        ]
        for roi in get_items(file.body, "StructureSetROISequence")
        if get_text(roi, "ROIName").decode("latin-1") == name
        and get_value(file.body, "ROIContourSequence") is not None
        and _is_unique(file, roi)
    ]


def _is_unique(file, roi):
    others = [
        get_numbers(other, "ROINumber") for other in get_items(file.body, "StructureSetROISequence")
    ]
    return others.count(get_numbers(roi, "ROINumber")) == 1


def _list_contours(file, roi):
    roi_contours = [
        item
        for item in get_items(file.body, "ROIContourSequence")
        if get_numbers(item, "ReferencedROINumber") == get_numbers(roi, "ROINumber")
    ]
    return [contour for item in roi_contours for contour in get_items(item, "ContourSequence")]


def _write_structure_set(series, image):
    """With the last pixel of each slice outlined."""
    voxels = np.zeros(image.voxels.shape, bool)
    voxels[:, -1, -1] = True
    file = elements.parse_file(
        encode_rtstruct(series, [Roi("A", Mask(voxels, image.grid))], scans.MODEL)
    )
    assert file.is_complete, "our structure set is malformed"
    return file.body


class _Slice:
    """What one file says of one of its frames."""

    def __init__(self, file, index):
        self.file, self.index = file, index
        groups = get_items(file.body, "PerFrameFunctionalGroupsSequence")[index : index + 1]
        groups += get_items(file.body, "SharedFunctionalGroupsSequence")
        macros = [
            get_items(group, f"{name}Sequence") for group in groups for name in _MACROS.split()
        ]
        self.attributes = [*(item for macro in macros for item in macro), file.body]
        self.stream = get_value(file.body, "PixelData") if self.is_compressed else None

    @property
    def is_compressed(self):
        return not isinstance(get_value(self.file.body, "PixelData"), bytes)

    def get_floats(self, keyword):
        return next(
            filter(None, (get_numbers(dataset, keyword) for dataset in self.attributes)), None
        )

    def get_int(self, keyword):
        with suppress(struct.error, TypeError):
            return struct.unpack(f"{self.file.byte_order}H", get_value(self.file.body, keyword))[0]
        return None

    @property
    def corners_mm(self):
        """The first pixel and the last (PS3.3 C.7.6.2.1.1)."""
        with suppress(TypeError, ValueError):
            along_row, along_column = np.reshape(self.get_floats("ImageOrientationPatient"), (2, 3))
            first, (dy, dx) = (
                np.array(self.get_floats("ImagePositionPatient")),
                self.get_floats("PixelSpacing"),
            )
            rows, columns = self.get_int("Rows"), self.get_int("Columns")
            vectors = np.array([along_row, along_column])
            if np.allclose(vectors @ vectors.T, np.eye(2), atol=0.003):
                extent_mm = along_row * dx * (columns - 1) + along_column * dy * (rows - 1)
                return np.array([first, first + extent_mm])
        return None

    def matches_pixels(self, actual, stored_values, modality):
        """PS3.5 8.1.1 and PS3.3 C.11.1. `stored_values` are those of an intact stream."""
        allocated, stored, high, signed = (
            self.get_int(keyword)
            for keyword in ("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")
        )
        if None in (allocated, stored, signed) or not 0 < stored <= allocated:
            return False
        if not self.is_compressed:
            data, size = get_value(self.file.body, "PixelData"), actual.size * allocated // 8
            frames = int((self.get_floats("NumberOfFrames") or [1])[0])
            if allocated not in (8, 16, 32) or not 0 <= len(data) - size * frames < min(
                actual.shape
            ):
                return False
            dtype = f"{self.file.byte_order}u{allocated // 8}"
            stored_values = np.frombuffer(data, dtype, actual.size, size * self.index).reshape(
                actual.shape
            )
        if stored_values.shape != actual.shape or int(stored_values.max()) >> allocated:
            return False
        if stored < allocated and high not in (None, stored - 1):
            return False
        options = [stored_values.astype(np.int64) % 2**stored]
        if signed:
            options[0] -= (options[0] >> (stored - 1)) << stored
        if self.is_compressed:  # PS3.5 8.2: the stream's own precision counts, if it differs
            options.append(stored_values.astype(np.int64))
            options.append(options[1] - (options[1] >> 11 << 12) * signed)
        (slope,), (intercept,) = (
            self.get_floats(keyword) or [default if modality == "MR" else np.nan]
            for keyword, default in (("RescaleSlope", 1), ("RescaleIntercept", 0))
        )
        padding = self.get_int("PixelPaddingValue")
        for pixels in options:
            expected = pixels * slope + intercept
            if modality == "CT":
                expected = np.clip(expected, -1024, 32767)
                expected[(pixels % 2**16 == padding) & (actual == -1024)] = -1024
            if np.allclose(actual, expected, rtol=1e-5, atol=1e-3):
                return True
        return False
