"""DICOM parsing through pydicom, with checks for truncated and duplicated elements."""

import io
import re
import zlib
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

from pydicom import uid
from pydicom.charset import convert_encodings, default_encoding
from pydicom.datadict import dictionary_VR, keyword_for_tag
from pydicom.dataelem import DataElement, RawDataElement, convert_raw_data_element
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.filereader import data_element_generator, read_sequence
from pydicom.sequence import Sequence
from pydicom.tag import BaseTag, Tag

from oncontour_core.errors import InputTooLargeError

get_tag = cache(Tag)

_MAX_CACHED_BYTES = 256
_BINARY_NUMBERS = {"AT", "FD", "FL", "SL", "SS", "SV", "UL", "US", "UV"}
_DIGITS = re.compile(rb"[-+.\deE\\ ]+")
_DECIMAL_COMMA = re.compile(rb"(?<=\d),(?=\d)")
_THOUSANDS = re.compile(rb" *[-+]?[1-9]\d{0,2},\d{3}")
_RESCALE_TAGS = (0x0028_1052, 0x0028_1053)
_UID = re.compile(r"[!-\[\]-~]{1,128}")


Elements = dict[BaseTag, DataElement | RawDataElement]
Encoding = tuple[bool, bool]
"""Implicit VR, and little endian."""

CORRUPT_DATA_MESSAGE = "it is cut short or garbled"
FIRST_DELIMITER_TAG = 0xFFFE_0000
UNDEFINED_LENGTH = 0xFFFF_FFFF

_DESCRIPTIVE_KEYWORDS = {  # anonymisers append a second value, and no result depends on which
    "StudyDate",
    "StudyTime",
    "StudyID",
    "StudyDescription",
    "SeriesDescription",
    "ReferringPhysicianName",
    "PositionReferenceIndicator",
}
_MAX_ITEMS = 250_000
_FIRST_TAG_AFTER_META = 0x0003_0000
_INFLATED_LIMIT_RANGE = (2**24, 2**30)
_MAX_INFLATION_RATIO = 100
_ITEM_BYTES = 8
_TAG_AND_LENGTH_BYTES = (8, 12)


_LAST_NEEDED_TAGS = (0x300E_0002, 0x7FE0_0010)  # Approval Status and Pixel Data; padding may follow
_SEQUENCE_DELIMITERS = (b"\xfe\xff\xdd\xe0", b"\xff\xfe\xe0\xdd")
_OBSERVATIONS_TAG = 0x3006_0080  # zeros before this sequence may have replaced contours


def get_value(dataset: Dataset, keyword: str) -> Any:
    """Return a value, or None if absent or empty. Raises `ValueError` if it is undecodable.

    Not for free text, whose decoding depends on the character set.
    """
    element = dataset.get_item(get_tag(keyword), keep_deferred=True)
    if element is None:
        return None
    try:
        if isinstance(element, RawDataElement) and element.length <= _MAX_CACHED_BYTES:
            value = _convert_value(*_make_cache_key(element))
        else:
            value = dataset[element.tag].value
    except Exception as error:  # of many types, and with the value in the message
        raise ValueError(f"its {keyword} cannot be decoded") from error
    return None if isinstance(value, str) and not value else value


def intern_element(element: RawDataElement) -> RawDataElement:
    """Return one shared object for equal short elements, which saves garbage collection time."""
    return (
        _make_raw_element(*_make_cache_key(element))
        if element.length <= _MAX_CACHED_BYTES
        else element
    )


def is_usable_uid(value: object) -> bool:
    """Return whether `value` can be written as a UID. Lenient, as anonymisers break the rules."""
    return isinstance(value, str) and bool(_UID.fullmatch(value))


def get_required_uid(dataset: Dataset, keyword: str) -> str:
    """Return the UID `keyword`. Raises `ValueError` if it is absent or unusable."""
    if not is_usable_uid(value := get_value(dataset, keyword)):
        raise ValueError(f"it has no {keyword}")
    return str(value)


def _make_cache_key(element: RawDataElement) -> tuple[Any, ...]:
    return int(element[0]), element[1], element[2], element[3], element[5], element[6]


@lru_cache(512)
def _make_raw_element(
    tag: int, vr: str | None, length: int, value: bytes, implicit: bool, little: bool
) -> RawDataElement:
    cached_tag = get_tag(keyword_for_tag(tag))  # identical keys compare fastest
    return RawDataElement(cached_tag, vr, length, value, 0, implicit, little)


@lru_cache(512)
def _convert_value(tag: int, vr: str | None, length: int, value: bytes, *encoding: bool) -> Any:
    if value and dictionary_VR(tag) in ("DS", "IS"):
        if _is_number_corrupt(vr, value):
            raise ValueError("the number is garbled")
        if vr not in _BINARY_NUMBERS:
            value = _normalise_decimals(tag, value)
    return convert_raw_data_element(RawDataElement(Tag(tag), vr, length, value, 0, *encoding)).value


def _normalise_decimals(tag: int, value: bytes) -> bytes:
    """Drop a trailing delimiter, and read the decimal comma that a writer's locale left."""
    value = value.rstrip(b"\0 ").removesuffix(b"\\")
    if b"." in value or (tag in _RESCALE_TAGS and _THOUSANDS.fullmatch(value)):
        return value
    return _DECIMAL_COMMA.sub(b".", value)


def _is_number_corrupt(vr: str | None, value: bytes) -> bool:
    """pydicom unpacks digits as binary if the VR says so, and drops a zero byte among them."""
    if vr in _BINARY_NUMBERS:
        return bool(_DIGITS.fullmatch(value))
    return b"\0" in value.rstrip(b"\0 ")


def read_file_meta(content: bytes) -> tuple[Dataset, uid.UID, int]:
    """Return the file meta information (maybe empty), transfer syntax and data set offset."""
    file = open_stream(
        content, 132 if content[128:132] == b"DICM" else 4 * content.startswith(b"DICM")
    )
    meta = Dataset(
        read_elements(
            file,
            detect_encoding(file, uid.ExplicitVRLittleEndian),
            stop_at_tag(_FIRST_TAG_AFTER_META),
        )
    )
    syntax = get_value(meta, "TransferSyntaxUID") or uid.ImplicitVRLittleEndian
    if not isinstance(syntax, uid.UID):
        raise ValueError("its TransferSyntaxUID is not one UID")
    return meta, syntax, file.tell()


def open_body(content: bytes, start: int, syntax: uid.UID, name: str) -> io.BytesIO:
    """Return a stream of the data set at offset `start`, inflated if `syntax` is deflated.

    Raises `InputTooLargeError`, naming the file `name`, if it inflates beyond the limit.
    """
    limit = min(
        max(len(content) * _MAX_INFLATION_RATIO, _INFLATED_LIMIT_RANGE[0]), _INFLATED_LIMIT_RANGE[1]
    )
    body = open_body_prefix(content, start, syntax, limit + 1)
    if syntax == uid.DeflatedExplicitVRLittleEndian and len(body.getvalue()) > limit:
        raise InputTooLargeError(
            f"{name} inflates to more than {limit:,} bytes. Export it uncompressed.",
            code="inflated_too_large",
        )
    return body


def open_body_prefix(
    content: bytes, start: int, syntax: uid.UID, inflated_bytes: int
) -> io.BytesIO:
    """As `open_body`, but stop inflating after `inflated_bytes`, without an error."""
    if syntax != uid.DeflatedExplicitVRLittleEndian:
        return open_stream(content, start)
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    return open_stream(inflater.decompress(memoryview(content)[start:], inflated_bytes))


def open_stream(content: bytes, start: int = 0) -> io.BytesIO:
    """Return a stream at offset `start`, which limits sequence items if `content` is large."""
    file = (
        _ItemLimitedStream(content)
        if len(content) > _MAX_ITEMS * _ITEM_BYTES
        else io.BytesIO(content)
    )
    file.seek(start)
    return file


def stop_at_tag(limit: int) -> Callable[[BaseTag, str | None, int], bool]:
    """Return a `stop_when` callback that stops at the first tag that is `limit` or greater."""
    return lambda tag, _vr, _length: int(tag) >= limit


def detect_encoding(file: io.BytesIO, syntax: uid.UID) -> Encoding:
    """Return the encoding, with implicit VR detected from the first element of `file`.

    Files misstate it in `syntax`. Later elements are unreliable, as a length can look like a VR.
    """
    first = file.read(6)
    file.seek(-len(first), io.SEEK_CUR)
    return not (first[4:].isalpha() and first[4:].isupper()), syntax != uid.ExplicitVRBigEndian


def read_elements(
    file: io.BytesIO,
    encoding: Encoding,
    stop_when: Callable[[BaseTag, str | None, int], bool],
    **options: Any,
) -> Elements:
    """Read elements until `stop_when`. `options` go to pydicom's `data_element_generator`.

    Raises `ValueError` for a truncated element, or a repeated one with another value.
    """
    elements: Elements = {}
    for element in data_element_generator(file, *encoding, stop_when, **options):
        earlier = elements.setdefault(element.tag, element)
        if earlier is not element and _strip_padding(earlier) != _strip_padding(element):
            keyword = keyword_for_tag(element.tag)
            if keyword and keyword not in _DESCRIPTIVE_KEYWORDS:  # PS3.5 7.1
                raise ValueError(f"it has two values for {keyword}")
    _check_lengths(elements.values())
    return elements


def _strip_padding(element: DataElement | RawDataElement) -> Any:
    value = element.value
    return value.rstrip(b" \0") if isinstance(value, bytes) else value


def read_sequence_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Parse and return the items of a sequence, none if it is absent. They are not cached.

    Raises `ValueError` if the sequence is truncated or corrupt.
    """
    element = dataset.get_item(get_tag(keyword), keep_deferred=True)
    if element is None or not element.value:
        return []
    items = element.value
    if isinstance(element, RawDataElement):
        is_unknown_vr = element.VR == "UN"  # PS3.5 6.2.2
        items = read_sequence(
            file := open_stream(items),
            element.is_implicit_VR or is_unknown_vr,
            element.is_little_endian or is_unknown_vr,
            len(items),
            dataset.original_character_set or default_encoding,
        )
        if file.read(1):
            raise ValueError(CORRUPT_DATA_MESSAGE)
    if not isinstance(items, Sequence):
        raise ValueError(f"its {keyword} is no sequence")
    for item in items:
        _check_item(item)
    return list(items)


def _check_item(item: Dataset) -> None:
    """Each element must start where the last one ends, or pydicom has dropped one between."""
    _check_lengths(item.values())
    end: int | None = item.seq_item_tell + _ITEM_BYTES
    for element in item.values():
        tag = int(element.tag)
        if isinstance(element, RawDataElement):
            start, length = element.value_tell, element.length
        else:  # a sequence of undefined length, or a value that has been decoded since
            start, length = element.file_tell or 0, UNDEFINED_LENGTH
        is_group_length = tag % 2**16 == 0
        if tag >= FIRST_DELIMITER_TAG or (is_group_length and length != 4):
            raise ValueError(CORRUPT_DATA_MESSAGE)
        if end is not None and start - end not in _TAG_AND_LENGTH_BYTES:
            raise ValueError(CORRUPT_DATA_MESSAGE)
        end = _find_end_offset(element)


def _find_end_offset(element: DataElement | RawDataElement) -> int | None:
    """None for a value that has been decoded since, or that only a search would delimit."""
    if isinstance(element, RawDataElement):
        return None if element.length == UNDEFINED_LENGTH else element.value_tell + element.length
    if element.VR != "SQ" or not element.is_undefined_length or element.file_tell is None:
        return None
    if not element.value:
        return element.file_tell + _ITEM_BYTES
    item = element.value[-1]
    end = _find_end_offset([*item.values()][-1]) if item else item.seq_item_tell + _ITEM_BYTES
    return end and end + _ITEM_BYTES * (1 + item.is_undefined_length_sequence_item)


def _check_lengths(elements: Iterable[DataElement | RawDataElement]) -> None:
    for element in elements:
        if (
            isinstance(element, RawDataElement)
            and element.value is not None
            and element.length not in (len(element.value), UNDEFINED_LENGTH)
        ):
            raise ValueError(CORRUPT_DATA_MESSAGE)


class _ItemLimitedStream(io.BytesIO):
    """A stream that limits the number of sequence items that pydicom parses from it.

    This relies on a pydicom internal, one `seek` for each item, because it parses a sequence of
    undefined length with no callback. An empty item is 8 bytes in the file and about 670 in memory,
    so the byte limits alone do not bound memory. `test_header_with_too_many_items_is_refused` fails
    if pydicom stops seeking.
    """

    seek_count = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self.seek_count += 1
        if self.seek_count > _MAX_ITEMS + 100:
            raise InputTooLargeError(
                f"A file has more than {_MAX_ITEMS:,} items in its header. "
                "Export single-frame images, or fewer regions.",
                code="too_many_items",
            )
        return super().seek(offset, whence)


def read_object(content: bytes, name: str) -> Dataset:
    """Parse the whole file `name`. Call it within `translate_parse_errors`."""
    meta, syntax, start = read_file_meta(content)
    body = open_body(content, start, syntax, name)
    last_tag, end = -1, body.tell()

    def is_done(tag: BaseTag, _vr: str | None, length: int) -> bool:
        nonlocal last_tag, end
        if last_tag in _LAST_NEEDED_TAGS and tag != last_tag:
            return True
        if (
            int(tag) == 0
            and last_tag >= _OBSERVATIONS_TAG
            and not body.getvalue()[body.tell() :].strip(b"\0")
        ):
            return True
        if int(tag) >= FIRST_DELIMITER_TAG or (int(tag) == 0 and last_tag >= 0):
            raise ValueError(CORRUPT_DATA_MESSAGE)
        last_tag, end = int(tag), body.tell() + length
        return False

    dataset = Dataset(read_elements(body, detect_encoding(body, syntax), is_done))
    if last_tag not in _LAST_NEEDED_TAGS and not _is_end_of_body(
        body.getvalue(), end, may_be_padded=last_tag >= _OBSERVATIONS_TAG
    ):
        raise ValueError(CORRUPT_DATA_MESSAGE)
    encodings = convert_encodings(get_value(dataset, "SpecificCharacterSet"))
    dataset.set_original_encoding(None, None, encodings)
    dataset.file_meta = FileMetaDataset(meta)
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def _is_end_of_body(body: bytes, end: int, *, may_be_padded: bool) -> bool:
    """Return whether `body` ends at `end`. pydicom ignores a trailing partial element header."""
    if end >= UNDEFINED_LENGTH:
        if not body.rstrip(b"\0").endswith(_SEQUENCE_DELIMITERS):
            return False
        end = len(body.rstrip(b"\0")) + 4
    is_padded = may_be_padded and end < len(body) and not body[end:].strip(b"\0")
    return end == len(body) or is_padded
