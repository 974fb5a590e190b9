"""One DICOM file: its header is read eagerly, and its pixels on demand."""

import errno
import logging
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset

from oncontour_core.errors import OncontourError, UnusableInput
from oncontour_core.imaging.dicom import parser
from oncontour_core.imaging.dicom.identity import IDENTITY_KEYWORDS
from oncontour_core.imaging.dicom.parser import get_tag, get_value, intern_element
from oncontour_core.imaging.dicom.sources import SourceFile

# pydicom reports harmless deviations together with the value, which may be a patient's name.
warnings.filterwarnings("ignore", module=r"pydicom(\.|$)")
logging.getLogger("pydicom").propagate = False

MULTI_FRAME_CLASSES = {
    uid.EnhancedCTImageStorage: "CT",
    uid.LegacyConvertedEnhancedCTImageStorage: "CT",
    uid.EnhancedMRImageStorage: "MR",
    uid.LegacyConvertedEnhancedMRImageStorage: "MR",
}
IMAGE_CLASSES = {uid.CTImageStorage: "CT", uid.MRImageStorage: "MR", **MULTI_FRAME_CLASSES}

_KEYWORDS = """
    SOPClassUID SOPInstanceUID ImageType InstanceNumber DerivationDescription
    AcquisitionNumber ConvolutionKernel
    Modality SeriesInstanceUID SeriesNumber SeriesDescription
    ImagePositionPatient ImageOrientationPatient PixelSpacing SliceThickness
    SamplesPerPixel PhotometricInterpretation NumberOfFrames Rows Columns
    BitsAllocated BitsStored HighBit PixelRepresentation PixelPaddingValue PixelPaddingRangeLimit
    RescaleIntercept RescaleSlope RescaleType LossyImageCompression
"""
_KEPT_TAGS = [int(get_tag(keyword)) for keyword in (*_KEYWORDS.split(), *IDENTITY_KEYWORDS)]
_LAST_REQUIRED_TAGS = {"CT": get_tag("RescaleSlope"), "MR": get_tag("PixelRepresentation")}
_FUNCTIONAL_GROUPS = [0x5200_9229, 0x5200_9230]
_PREFIX_SIZES = (2**13, 2**18, 2**22, 2**25)
_MAX_KEPT_BYTES = 2**17
_AFTER_IMAGE_PIXEL_MODULE = 0x0029_0000
_PIXEL_GROUP = 0x7FE0_0000
_PIXEL_DATA = 0x7FE0_0010
_QUOTABLE_ERRORS = (ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)
_SYSTEM_ERRNOS = (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass(frozen=True, eq=False)
class DicomFile:
    """The parsed header of a file, and the offsets from which its pixels can be read."""

    source: SourceFile
    header: Dataset
    """Only `_KEYWORDS`, the identity, and the functional groups of a multi-frame image."""
    sop_class: uid.UID
    syntax: uid.UID
    body_start: int
    has_pixels: bool
    """False if nothing follows the header."""
    _header_end: int
    _encoding: parser.Encoding

    def check_has_pixels(self) -> None:
        """Raise `ValueError` if this is a CT or MR image that ends with its header."""
        if self.sop_class in IMAGE_CLASSES and not self.has_pixels:
            raise ValueError("it ends before its pixels")

    def read_pixel_data(self, described_bytes: int) -> tuple[memoryview, str]:
        """Return a view of Pixel Data, and its VR. Compressed data include all trailing bytes.

        `described_bytes` is the decoded size that the header states, and bounds the file's size.
        Raises `ValueError` if the pixels are absent or truncated.
        """
        content = self.source.read_at_most(2 * (described_bytes + _PREFIX_SIZES[-1]))
        body = parser.open_body(content, self.body_start, self.syntax, self.source.name)
        body.seek(self._header_end)
        trailing_elements = parser.read_elements(
            body,
            self._encoding,
            lambda tag, _vr, _length: not 0 < int(tag) <= _PIXEL_DATA,
            defer_size=0,
            specific_tags=[*_KEPT_TAGS, _PIXEL_DATA],
        )
        element = trailing_elements.pop(get_tag("PixelData"), None)
        if trailing_elements:
            raise ValueError("its elements are out of order")
        if not isinstance(element, RawDataElement):
            raise ValueError("it ends before its pixels")
        pixels = memoryview(body.getvalue())[element.value_tell :][: element.length]
        if element.length != len(pixels) and not self.syntax.is_compressed:
            raise ValueError("its pixels are cut short, or are not in its transfer syntax")
        return pixels, element.VR or "OW"


def read_header(source: SourceFile, *, require_pixels: bool = True) -> DicomFile | None:
    """Return the header, or None for a file that is not DICOM and does not claim to be.

    Raises `UnusableInput` if it is damaged or, with `require_pixels`, is a CT or MR image that ends
    before its pixels.
    """
    with translate_parse_errors(source.name):
        file = _read_header(source)
        if file and require_pixels:
            file.check_has_pixels()
        return file


def read_media_storage_class(source: SourceFile) -> uid.UID | None:
    """Return the SOP class in the file meta information. Raises `UnusableInput` if damaged."""
    with translate_parse_errors(source.name), source.open() as file:
        meta, _, _ = parser.read_file_meta(file.read(_PREFIX_SIZES[0]))
        stated_class = get_value(meta, "MediaStorageSOPClassUID")
        return stated_class if isinstance(stated_class, uid.UID) else None


def _read_header(source: SourceFile) -> DicomFile | None:
    with source.open() as file:
        prefix = file.read(_PREFIX_SIZES[0])
        if prefix[128:132] == b"DICM" or prefix[:4] == b"DICM":
            return _parse_growing_prefix(source, file, prefix, _PREFIX_SIZES)
        if prefix[:2] in (b"\x02\x00", b"\x08\x00"):  # the first group of a bare data set, if DICOM
            with suppress(Exception):
                return _parse_growing_prefix(source, file, prefix, _PREFIX_SIZES[:2])
        base = source.name.rpartition("/")[2].lower()
        if base.endswith((".dcm", ".ima")) and not base.startswith("._"):
            raise ValueError("it is named as DICOM but holds none")
        return None


@contextmanager
def translate_parse_errors(name: str) -> Iterator[None]:
    """Turn any parser or decoder error into `UnusableInput` (`damaged_file`) for file `name`.

    An `OncontourError`, a `MemoryError` and an operating system failure pass through unchanged.
    """
    try:
        yield
    except (OncontourError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _SYSTEM_ERRNOS:
            raise
        # The messages of other error types are uninformative, or quote the file.
        cause = parser.CORRUPT_DATA_MESSAGE
        if type(error) in _QUOTABLE_ERRORS:
            cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UnusableInput(
            f"{name} is damaged: {cause}. Export it again.", code="damaged_file"
        ) from error


def _parse_growing_prefix(
    source: SourceFile, file: IO[bytes], prefix: bytes, sizes: Sequence[int]
) -> DicomFile:
    """Parse prefixes of increasing `sizes`, since most headers are short and all are bounded."""
    for size in sizes:
        prefix += file.read(size - len(prefix))
        try:
            parsed = _parse_prefix(source, prefix, size)
        except OncontourError:
            raise
        except Exception:
            if len(prefix) < size:
                raise
        else:
            if parsed:
                return parsed
    raise ValueError(f"its header does not end within {sizes[-1]:,} bytes")


def _parse_prefix(source: SourceFile, prefix: bytes, size: int) -> DicomFile | None:
    """Return None if the header may extend beyond `prefix`, the file's first `size` bytes."""
    meta, syntax, body_start = parser.read_file_meta(prefix)
    body = parser.open_body_prefix(prefix, body_start, syntax, _PREFIX_SIZES[-1])
    encoding = parser.detect_encoding(body, syntax)
    start = body.tell()
    elements = parser.read_elements(
        body, encoding, parser.stop_at_tag(_AFTER_IMAGE_PIXEL_MODULE), specific_tags=_KEPT_TAGS
    )
    header = _build_header(elements)
    stated_class = get_value(meta, "MediaStorageSOPClassUID")
    sop_class = get_value(header, "SOPClassUID") or stated_class
    if isinstance(sop_class, uid.UID) and sop_class in MULTI_FRAME_CLASSES:
        header.update(
            parser.read_elements(
                body, encoding, parser.stop_at_tag(_PIXEL_GROUP), specific_tags=_FUNCTIONAL_GROUPS
            )
        )
    elif (
        str(sop_class) in IMAGE_CLASSES
        and _LAST_REQUIRED_TAGS[IMAGE_CLASSES[sop_class]] not in header
    ):
        body.seek(start)  # a private group may have been written out of tag order
        stop = parser.stop_at_tag(_PIXEL_GROUP)
        header = _build_header(parser.read_elements(body, encoding, stop, specific_tags=_KEPT_TAGS))
    header_end = body.tell()
    has_more_data = bool(body.read(1))
    if len(prefix) == size and not has_more_data:
        return None
    if not isinstance(sop_class, uid.UID):
        raise ValueError("it has no SOP Class UID")
    if str(stated_class) in IMAGE_CLASSES and sop_class.name == sop_class:
        raise ValueError("its two SOP Class UIDs disagree")
    if not header and not (has_more_data or sop_class == uid.MediaStorageDirectoryStorage):
        raise ValueError(parser.CORRUPT_DATA_MESSAGE)
    return DicomFile(
        source, header, sop_class, syntax, body_start, has_more_data, header_end, encoding
    )


def _build_header(elements: parser.Elements) -> Dataset:
    raw = [
        intern_element(element)
        for element in elements.values()
        if isinstance(element, RawDataElement)
    ]
    if len(raw) < len(elements) or sum(element.length for element in raw) > _MAX_KEPT_BYTES:
        raise ValueError(parser.CORRUPT_DATA_MESSAGE)
    return Dataset({element.tag: element for element in raw})
