"""A pydicom decoding plugin on imagecodecs.

Its decoders release the GIL, so slices decode in parallel, and they report the size that the
compressed stream itself gives, so a header with the wrong Rows cannot shear an image.
"""

import struct
from collections.abc import Callable
from typing import Any

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN_NAME = "oncontour"

_DECODERS: dict[str, Callable[..., Any]] = {
    uid.JPEGBaseline8Bit: imagecodecs.jpeg8_decode,
    uid.JPEGExtended12Bit: imagecodecs.jpeg8_decode,
    uid.JPEGLossless: imagecodecs.jpeg8_decode,
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_decode,
    uid.JPEGLSLossless: imagecodecs.jpegls_decode,
    uid.JPEGLSNearLossless: imagecodecs.jpegls_decode,
    uid.JPEG2000Lossless: imagecodecs.jpeg2k_decode,
    uid.JPEG2000: imagecodecs.jpeg2k_decode,
    uid.HTJ2KLossless: imagecodecs.jpeg2k_decode,
    uid.HTJ2KLosslessRPCL: imagecodecs.jpeg2k_decode,
    uid.HTJ2K: imagecodecs.jpeg2k_decode,
}
COMPRESSED_SYNTAXES = (*_DECODERS, uid.RLELossless)

_END_OF_IMAGE = b"\xff\xd9"  # the same marker in JPEG, JPEG-LS and JPEG 2000
_PADDING_BYTES = b"\0\xff "
_MAX_PADDING = 16
_START_OF_JPEG_2000 = b"\xff\x4f\xff\x51"
_MAX_TILES = 4096


def is_available(syntax: str) -> bool:
    """Return whether the plugin decodes `syntax`. pydicom calls it by this name."""
    return syntax in COMPRESSED_SYNTAXES


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytearray:
    """Return the pixels of one compressed frame, writable since pydicom corrects signs in place.

    Raises `ValueError` if `stream` is truncated or contradicts the header in `runner`.
    """
    shape = (runner.rows, runner.columns)
    if runner.transfer_syntax == uid.RLELossless:
        dtype = np.dtype(f"<u{runner.bits_allocated // 8}")
        decoded = imagecodecs.dicomrle_decode(stream, dtype, out=(shape[0] + 1) * shape[1] * 4)
        pixels = np.frombuffer(decoded, dtype).reshape(shape)
    else:
        if (
            _END_OF_IMAGE not in stream.rstrip(_PADDING_BYTES)[-_MAX_PADDING:]
        ):  # libjpeg would add grey
            raise ValueError("the compressed image is cut short")
        if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
            _check_jpeg_2000(stream, shape)
        # A buffer of the header's size bounds the allocation, whatever size the stream states.
        buffer = bytearray(shape[0] * shape[1] * 4)
        pixels = _DECODERS[runner.transfer_syntax](stream, out=buffer)
    _check_shape(pixels.shape, shape)
    size = runner.bits_allocated // 8
    if pixels.itemsize > size:
        raise ValueError("the compressed image has more bits than the header allocates")
    if pixels.dtype.kind == "i" and not runner.pixel_representation and pixels.min() < 0:
        raise ValueError("the compressed image is signed, and the header says unsigned")
    return bytearray(pixels.astype(f"<{pixels.dtype.kind}{size}", copy=False))


def _check_jpeg_2000(stream: bytes, shape: tuple[int, int]) -> None:
    """OpenJPEG allocates whatever the SIZ marker claims, before it checks the output buffer."""
    if (start := stream.find(_START_OF_JPEG_2000)) < 0:
        raise ValueError("the compressed image is not JPEG 2000")
    right, bottom, left, top, tile_width, tile_height, _, _, component_count = struct.unpack_from(
        ">8x8IH", stream, start
    )
    _check_shape((bottom - top, right - left), shape)
    if component_count != 1 or tile_width * tile_height * _MAX_TILES < right * bottom:
        raise ValueError("the compressed image has several components, or too many tiles")


def _check_shape(actual: tuple[int, ...], expected: tuple[int, int]) -> None:
    if actual != expected:
        raise ValueError(f"the compressed image is {actual}, and the header says {expected}")


for _syntax in COMPRESSED_SYNTAXES:
    get_decoder(_syntax).add_plugin(PLUGIN_NAME, (__name__, "decode_frame"))
