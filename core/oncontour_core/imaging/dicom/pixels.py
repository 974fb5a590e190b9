"""The pixels of a series, as Hounsfield units for CT."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from pydicom import uid

from oncontour_core.imaging.dicom.decoding import decode_slices, group_by_file, rescale_into
from oncontour_core.imaging.dicom.files import translate_parse_errors
from oncontour_core.imaging.dicom.frames import Frame
from oncontour_core.imaging.dicom.parser import get_value
from oncontour_core.imaging.dicom.series import Series
from oncontour_core.imaging.geometry import Image

_MAX_DECODER_THREADS = 16
_LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)


def read_pixels(series: Series) -> Image:
    """Decode and rescale `series`: int16 for CT with an integer rescale, otherwise float32.

    Raises `UnusableInput` if a file is damaged or its transfer syntax is unsupported.
    """
    is_ct = series.modality == "CT"
    has_integer_rescale = all(
        value.is_integer() for frame in series.frames for value in frame.rescale or ()
    )
    voxels = np.empty(
        series.grid.shape_zyx, np.int16 if is_ct and has_integer_rescale else np.float32
    )

    def decode_file(slices: list[tuple[int, Frame]]) -> None:
        with translate_parse_errors(slices[0][1].file.source.name):
            for z, frame, pixels in decode_slices(slices):
                rescale_into(voxels[z], pixels, frame, is_ct=is_ct)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_DECODER_THREADS)) as pool:
        list(pool.map(decode_file, group_by_file(enumerate(series.frames))))
    return Image(voxels, series.grid)


def has_lossy_compression(series: Series) -> bool:
    """Return whether any file's header or transfer syntax shows lossy compression."""
    for file in {frame.file for frame in series.frames}:
        with translate_parse_errors(file.source.name):
            is_flagged = get_value(file.header, "LossyImageCompression") == "01"
        if is_flagged or file.syntax in _LOSSY_SYNTAXES:
            return True
    return False
