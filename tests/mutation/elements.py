"""A DICOM file as plain elements (PS3.5 7, PS3.10 7), without pydicom's lenient parser."""

import re
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass, field

from pydicom.datadict import DicomDictionary, tag_for_keyword

IMPLICIT, EXPLICIT, DEFLATED, BIG = (
    f"1.2.840.10008.1.2{end}".encode() for end in ("", ".1", ".1.99", ".2")
)
PIXEL_DATA = 0x7FE0_0010

_LONG_VRS = {
    b"OB",
    b"OD",
    b"OF",
    b"OL",
    b"OV",
    b"OW",
    b"SQ",
    b"SV",
    b"UC",
    b"UN",
    b"UR",
    b"UT",
    b"UV",
}
_ITEM, _ITEM_END, _SEQUENCE_END = 0xFFFE_E000, 0xFFFE_E00D, 0xFFFE_E0DD
_UNDEFINED_LENGTH = 0xFFFF_FFFF


@dataclass
class Element:
    tag: int
    vr: bytes
    value: bytes | list
    """A sequence lists the elements of each item, and compressed pixels their fragments."""


@dataclass
class ParsedFile:
    meta: list = field(default_factory=list)
    body: list = field(default_factory=list)
    is_complete: bool = False
    """If not, it has only the elements that end before the fault."""

    @property
    def syntax(self):
        return get_text(self.meta, "TransferSyntaxUID") or IMPLICIT

    @property
    def byte_order(self):
        return ">" if self.syntax == BIG else "<"


def get_value(elements, keyword):
    """None if absent, and if there twice with different values."""
    tag = tag_for_keyword(keyword)
    values = [element.value for element in elements if element.tag == tag]
    return values[0] if values and values.count(values[0]) == len(values) else None


def get_text(elements, keyword):
    values = get_value(elements, keyword)
    return values.strip(b" \0") if isinstance(values, bytes) else b""


def get_items(elements, keyword):
    values = get_value(elements, keyword)
    return values if isinstance(values, list) else []


def get_numbers(elements, keyword):
    """A decimal comma and a trailing delimiter each have one meaning."""
    with suppress(ValueError):
        value = re.sub(rb"(\d),(\d)", rb"\1.\2", get_text(elements, keyword)).removesuffix(b"\\")
        return [float(part) for part in value.split(b"\\")]
    return None


def parse_file(content):
    file = ParsedFile()
    with suppress(ValueError, struct.error, zlib.error):
        cursor = _Cursor(content, 132, "<")
        while content[cursor.offset : cursor.offset + 2] == b"\2\0":
            file.meta.append(cursor.read_element(explicit=True))
        rest = content[cursor.offset :]
        if file.syntax == DEFLATED:
            rest = zlib.decompressobj(-15).decompress(rest)
        cursor = _Cursor(rest, 0, file.byte_order)
        while cursor.offset < len(rest):
            file.body.append(cursor.read_element(explicit=rest[4:6].isalpha()))
        file.is_complete = True
    return file


def encode_file(file, *, undefined_lengths=False):
    body = _encode(file.body, file.byte_order, file.syntax != IMPLICIT, undefined_lengths)
    if file.syntax == DEFLATED:
        body = zlib.compress(body, wbits=-15)
    return bytes(128) + b"DICM" + _encode(file.meta, "<", True, False) + body


class _Cursor:
    def __init__(self, content, offset, order):
        self.content, self.offset, self.order = content, offset, order

    def read_bytes(self, count):
        self.offset += count
        if self.offset > len(self.content):
            raise ValueError("past the end")
        return self.content[self.offset - count : self.offset]

    def read_number(self, code):
        return struct.unpack(self.order + code, self.read_bytes(struct.calcsize("<" + code)))[0]

    def read_tag(self):
        return self.read_number("H") << 16 | self.read_number("H")

    def read_element(self, *, explicit):
        tag = self.read_tag()
        if tag >> 16 == 0xFFFE:
            raise ValueError("unexpected item tag")
        vr = self.read_bytes(2) if explicit else DicomDictionary.get(tag, ["UN"])[0][:2].encode()
        if explicit and vr in _LONG_VRS:
            self.read_bytes(2)
        length = self.read_number("H" if explicit and vr not in _LONG_VRS else "I")
        if vr != b"SQ" and length != _UNDEFINED_LENGTH:
            return Element(tag, vr, self.read_bytes(length))
        return Element(
            tag, vr, self.read_list(length, _SEQUENCE_END, lambda: self.read_item(tag, explicit))
        )

    def read_item(self, parent_tag, explicit):
        if self.read_tag() != _ITEM:
            raise ValueError("no item")
        length = self.read_number("I")
        if parent_tag == PIXEL_DATA:
            return self.read_bytes(length)
        return self.read_list(length, _ITEM_END, lambda: self.read_element(explicit=explicit))

    def read_list(self, length, delimiter, read):
        values, end = [], self.offset + length
        while length == _UNDEFINED_LENGTH and not self.content.startswith(
            _encode_tag(delimiter, self.order), self.offset
        ):
            values.append(read())
        while length != _UNDEFINED_LENGTH and self.offset < end:
            values.append(read())
        if length == _UNDEFINED_LENGTH:
            self.read_bytes(8)
        elif self.offset != end:
            raise ValueError("the lengths do not nest")
        return values


def _encode_tag(tag, order):
    return struct.pack(f"{order}HH", *divmod(tag, 0x10000))


def _encode(elements, order, explicit, undefined_lengths):
    def encode_header(tag, length):
        return _encode_tag(tag, order) + struct.pack(f"{order}I", length)

    def encode_item(content):
        if isinstance(content, bytes):
            return encode_header(_ITEM, len(content)) + content
        content = _encode(content, order, explicit, undefined_lengths)
        if undefined_lengths:
            return encode_header(_ITEM, _UNDEFINED_LENGTH) + content + encode_header(_ITEM_END, 0)
        return encode_item(content)

    parts = []
    for element in elements:
        is_list = isinstance(element.value, list)
        content = b"".join(map(encode_item, element.value)) if is_list else element.value
        length = len(content)
        if is_list and (undefined_lengths or element.tag == PIXEL_DATA):
            content, length = content + encode_header(_SEQUENCE_END, 0), _UNDEFINED_LENGTH
        layout = "2s2xI" if element.vr in _LONG_VRS else "2sH"
        head = _encode_tag(element.tag, order) + struct.pack(order + layout, element.vr, length)
        parts += [head if explicit else encode_header(element.tag, length), content]
    return b"".join(parts)
