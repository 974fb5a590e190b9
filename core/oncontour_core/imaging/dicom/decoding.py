"""The Pixel Data of one file, as stored values and then in the modality's units."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.pixels import get_decoder

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.codecs import COMPRESSED_SYNTAXES, PLUGIN_NAME
from oncontour_core.imaging.dicom.files import MULTI_FRAME_CLASSES
from oncontour_core.imaging.dicom.frames import Frame, get_int
from oncontour_core.imaging.dicom.parser import get_value
from oncontour_core.imaging.geometry import AIR_HU, Shape

_MAX_HU = 2**15 - 1
_MONOCHROME_VALUES = ("", "MONOCHROME1", "MONOCHROME2")
_PADDING_KEYWORDS = ("PixelPaddingValue", "PixelPaddingRangeLimit")
_ITEM_TAG = b"\xfe\xff\x00\xe0"


def group_by_file(slices: Iterable[tuple[int, Frame]]) -> Iterable[list[tuple[int, Frame]]]:
    """Group (slice index, frame) pairs so that each file is decoded once."""
    groups = defaultdict(list)
    for z, frame in slices:
        groups[frame.file].append((z, frame))
    return groups.values()


def decode_slices(slices: list[tuple[int, Frame]]) -> Iterator[tuple[int, Frame, NDArray[Any]]]:
    """Yield each (slice index, frame) of one file with its stored values.

    Call it within `translate_parse_errors`.
    """
    file, shape_yx = slices[0][1].file, slices[0][1].shape_yx
    check_syntax(file.syntax, file.source.name)
    is_multi_frame = file.sop_class in MULTI_FRAME_CLASSES
    shape = (get_int(file.header, "NumberOfFrames") if is_multi_frame else 1, *shape_yx)
    header = file.header
    allocated, stored, signed = (
        get_int(header, keyword)
        for keyword in ("BitsAllocated", "BitsStored", "PixelRepresentation")
    )
    if allocated not in (8, 16, 32):
        raise ValueError(f"its BitsAllocated is {allocated}")
    if (
        str(get_value(header, "PhotometricInterpretation") or "").strip().upper()
        not in _MONOCHROME_VALUES
    ):
        raise ValueError("its PhotometricInterpretation is not monochrome")
    # pydicom takes the lowest bits, and old editions of PS3.5 8.1.1 allowed others.
    is_low_aligned = stored >= allocated or get_value(header, "HighBit") in (None, stored - 1)
    data, vr = file.read_pixel_data(math.prod(shape) * allocated // 8)
    selected = {frame.number or 1: (z, frame) for z, frame in slices}
    decoded = decode_frames(
        data,
        file.syntax,
        shape,
        bits_allocated=allocated,
        bits_stored=stored if is_low_aligned else allocated,
        pixel_representation=signed,
        pixel_vr=vr,
    )
    for number, pixels in enumerate(decoded, start=1):
        if not is_low_aligned:
            _check_low_aligned(pixels, stored, get_int(header, "HighBit"))
        if number in selected:
            yield *selected[number], pixels


def _check_low_aligned(pixels: NDArray[Any], bits_stored: int, high_bit: int) -> None:
    """Accept a wrong HighBit only if the values fit the low bits and use the lowest of them."""
    lowest = -(2 ** (bits_stored - 1)) if pixels.dtype.kind == "i" else 0
    fits = lowest <= int(pixels.min()) and int(pixels.max()) < lowest + 2**bits_stored
    shift = min(high_bit + 1, 8 * pixels.itemsize) - bits_stored
    if not fits or (shift > 0 and pixels.any() and not (pixels.astype(np.int64) % 2**shift).any()):
        raise ValueError("its HighBit is not one less than its BitsStored")


def check_syntax(syntax: uid.UID, name: str) -> None:
    """Raise `UnusableInput`, naming the file `name`, if there is no decoder for `syntax`."""
    if syntax not in COMPRESSED_SYNTAXES and syntax not in uid.UncompressedTransferSyntaxes:
        raise UnusableInput(
            f"{name} is compressed as {syntax.name}, which cannot be read. Export it uncompressed.",
            code="unsupported_transfer_syntax",
        )


def decode_frames(
    data: memoryview, syntax: uid.UID, shape: Shape, **options: Any
) -> Iterator[NDArray[Any]]:
    """Yield the stored values of each frame of monochrome Pixel Data.

    `shape` is (frames, rows, columns), and `options` are those of pydicom's decoders.
    Raises `ValueError` if `data` does not have that shape.
    """
    count, rows, columns = shape
    expected = math.prod(shape) * options["bits_allocated"] // 8
    if syntax.is_compressed and data[:4] != _ITEM_TAG and len(data) == expected + expected % 2:
        syntax = uid.ExplicitVRLittleEndian  # decompressed by a tool that kept the file meta
    compressed = syntax in COMPRESSED_SYNTAXES
    if not compressed and not _is_complete_or_padded(data, expected, shape):
        raise ValueError(f"it holds {len(data):,} bytes of pixels and describes {expected:,}")
    decoded = get_decoder(syntax).iter_array(
        bytes(data) if compressed else data,
        raw=True,
        decoding_plugin=PLUGIN_NAME if compressed else "",
        number_of_frames=count,
        rows=rows,
        columns=columns,
        samples_per_pixel=1,
        photometric_interpretation="MONOCHROME2",
        pixel_keyword="PixelData",
        view_only=True,
        **options,
    )
    number = 0
    for number, (pixels, _) in enumerate(islice(decoded, count + 1), start=1):
        if number <= count:
            yield pixels
    if number != count:
        raise ValueError("it describes another number of frames than it holds")


def _is_complete_or_padded(data: memoryview, expected_bytes: int, shape: Shape) -> bool:
    """Accept trailing padding, unless it could be further columns or a frame."""
    count, rows, columns = shape
    excess = len(data) - expected_bytes
    if excess < max(min(rows, columns), 2):
        return excess >= 0
    could_be_columns = rows != columns and excess % (expected_bytes // columns) == 0
    is_uniform = not np.ptp(np.frombuffer(data[expected_bytes:], np.uint8))
    return is_uniform and excess < expected_bytes // count and not could_be_columns


def rescale_into(out: NDArray[Any], pixels: NDArray[Any], frame: Frame, *, is_ct: bool) -> None:
    """Write the stored `pixels` to `out` in the modality's units; for CT, padding becomes air."""
    slope, intercept = frame.rescale or (1, 0)
    if out.dtype == np.int16 and pixels.itemsize == 2 and slope == 1 and abs(intercept) < 2**14:
        # Nearly every CT. Clipped first, it needs no wider type: the sum wraps to the right value.
        type_range = np.iinfo(native := pixels.dtype.newbyteorder("="))
        bounds = max(AIR_HU - intercept, type_range.min), min(_MAX_HU - intercept, type_range.max)
        np.clip(pixels, *np.array(bounds, native), out=out.view(native))
        out += int(intercept)
    else:
        values = pixels * np.float32(slope) + np.float32(intercept)
        out[:] = np.clip(values, AIR_HU, _MAX_HU, out=values) if is_ct else values
    if is_ct:
        _replace_padding(out, pixels, frame)


def _replace_padding(values: NDArray[Any], pixels: NDArray[Any], frame: Frame) -> None:
    """Padding (PS3.3 C.7.5.1.1.2) becomes air, where it reaches in from the image's sides."""
    padding_values = [
        _get_padding_value(frame.file.header, keyword) for keyword in _PADDING_KEYWORDS
    ]
    if not (padding_values := [end for end in padding_values if end is not None]):
        return
    limits = np.array(padding_values, np.int64).astype(pixels.dtype)
    slope, intercept = frame.rescale or (1, 0)
    if (limits.astype(float) * slope + intercept).max() <= AIR_HU:
        return
    padding = (pixels >= limits.min()) & (pixels <= limits.max())
    values[np.logical_and.accumulate(padding, axis=1)] = AIR_HU
    values[np.logical_and.accumulate(padding[:, ::-1], axis=1)[:, ::-1]] = AIR_HU


def _get_padding_value(header: Dataset, keyword: str) -> int | None:
    """None if absent, or garbled: the attribute is optional."""
    try:
        value = get_value(header, keyword)
        if isinstance(value, bytes):  # it is signed or not as the pixels are, whatever its VR
            value = np.frombuffer(value, "<u2").tolist()
        numbers = set(np.array(value, float).ravel().tolist())
    except (ValueError, TypeError):
        return None
    number = numbers.pop() if len(numbers) == 1 else math.nan
    return int(number) if number.is_integer() and abs(number) < 2**32 else None
