"""Building and encoding DICOM data sets."""

import io
import struct
from typing import Any

from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.valuerep import format_number_as_ds

from oncontour_core.imaging.dicom.parser import get_tag

MANUFACTURER = "oncontour"
IMPLEMENTATION_CLASS_UID = "2.25.191853607243190576618440982417733860571"

_ITEM_TAG = 0xFFFE_E000


def make_dataset(**values: Any) -> Dataset:
    """Return a data set with an attribute for each keyword argument."""
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def format_decimals(*numbers: float) -> list[str]:
    """Return each number as a Decimal String, with the precision that 16 characters allow."""
    return [format_number_as_ds(float(number)).removesuffix(".0") for number in numbers]


def encode_file(dataset: Dataset) -> bytes:
    """Return the DICOM file of `dataset`, in the transfer syntax of its `file_meta`."""
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def encode_result_file(dataset: Dataset, syntax: uid.UID) -> bytes:
    """Give `dataset` oncontour's file meta information, and return its file in `syntax`."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.file_meta.ImplementationClassUID = uid.UID(IMPLEMENTATION_CLASS_UID)
    dataset.file_meta.ImplementationVersionName = MANUFACTURER
    return encode_file(dataset)


def encode_text(value: str, padding: bytes = b" ") -> bytes:
    """Return `value` in ASCII, padded to an even length. A UID's `padding` is a zero byte."""
    return value.encode("ascii", "replace") + padding * (len(value) % 2)


def encode_element(tag: int, value: bytes) -> bytes:
    """Return a data element in Implicit VR Little Endian (PS3.5 7.1.3)."""
    return struct.pack("<HHI", *divmod(tag, 2**16), len(value)) + value


def encode_item(**values: bytes) -> bytes:
    """Return a sequence item (PS3.5 7.5) of encoded values, given by keyword in tag order.

    A structure set has an item for each slice and each outline. Encoding those through pydicom
    takes most of the time that writing the file takes.
    """
    elements = (encode_element(get_tag(keyword), value) for keyword, value in values.items())
    return encode_element(_ITEM_TAG, b"".join(elements))


def set_encoded_sequence(dataset: Dataset, keyword: str, items: bytes) -> None:
    """Add a sequence of `encode_item` results to a data set that is written in Implicit VR."""
    dataset.add_new(keyword, "OB", items)  # pydicom writes OB unchanged, and omits the VR
