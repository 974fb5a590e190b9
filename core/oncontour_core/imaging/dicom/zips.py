"""Zips through `zipfile`, with the checks that it leaves out."""

import copy
import errno
import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import imagecodecs

from oncontour_core.errors import InputTooLargeError, UnusableInput

_END_RECORD_BYTES = 56
_DIRECTORY_ENTRY = b"PK\x01\x02"
_SIZE_IN_LOCAL_HEADER = 22
_ENCRYPTED = 0x1
_DEFLATE64 = 9
_MAX_RATIOS = {zipfile.ZIP_STORED: 1032, zipfile.ZIP_DEFLATED: 1032, _DEFLATE64: 2**15}
"""For each method that is read, a bound on its compression ratio."""
_DEFLATE64_INPUT_BYTES = 1024  # bounds one step's output, which the library does not
_SPLIT_MARKERS = (b"PK\x07\x08", b"PK00")  # APPNOTE 8.5.3 and 8.5.4

SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06", *_SPLIT_MARKERS)
"""The first four bytes of a zip."""


class ZipReader(io.BufferedReader):
    """A stream that bounds the central directory, which `zipfile` reads in one unbounded call."""

    remaining_bytes: int | None = None
    """The remaining budget for central directories, which nested zips share."""

    def read(self, size: int | None = -1, /) -> bytes:
        """Read `size` bytes. Raises `InputTooLargeError` if that exceeds `remaining_bytes`."""
        if self.remaining_bytes is not None and size and size > _END_RECORD_BYTES:
            self.remaining_bytes -= size
            if self.remaining_bytes < 0:
                raise InputTooLargeError(
                    "The zip lists too many files. Send only the one series.", code="too_many_files"
                )
        return super().read(size)


@contextmanager
def translate_zip_errors(name: str) -> Iterator[None]:
    """Turn any error from reading the zip `name` into `UnusableInput` (`damaged_zip`)."""
    try:
        yield
    except (InputTooLargeError, MemoryError):
        raise
    except Exception as error:  # of any type; a negative offset is EINVAL
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        raise _make_damaged_error(name) from error


def check_directory(archive: zipfile.ZipFile, file: IO[bytes], name: str) -> None:
    """Raise `UnusableInput` (`damaged_zip`) if the central directory contradicts `file`."""
    file.seek(0)
    start = 4 if file.read(4) in _SPLIT_MARKERS else 0
    if not _is_consistent(archive, start) or any(
        _has_zeroed_entry(m, file) for m in archive.infolist()
    ):
        raise _make_damaged_error(name)


def _is_consistent(archive: zipfile.ZipFile, start: int) -> bool:
    """`zipfile` checks none of this.

    It takes the directory of a zip within one that is cut short for the outer one's, lets an entry
    with a wrong length swallow the next ones, and believes any size.
    """
    members = archive.infolist()
    return (
        min((member.header_offset for member in members), default=archive.start_dir) == start
        and sum(member.compress_size for member in members) <= archive.start_dir
        and not any(
            _DIRECTORY_ENTRY in member.orig_filename.encode() + member.extra + member.comment
            or (
                member.compress_type in _MAX_RATIOS
                and member.file_size > member.compress_size * _MAX_RATIOS[member.compress_type]
            )
            for member in members
        )
    )


def _has_zeroed_entry(member: zipfile.ZipInfo, file: IO[bytes]) -> bool:
    """Detect a zeroed directory entry, a valid empty file, by the size in the local header."""
    if member.file_size:
        return False
    file.seek(member.header_offset + _SIZE_IN_LOCAL_HEADER)
    return file.read(4) not in (bytes(4), b"\xff" * 4)  # the latter stands for a Zip64 size


def check_readable(member: zipfile.ZipInfo, zip_name: str) -> None:
    """Raise `UnusableInput` if `member` is encrypted or has an unsupported compression method."""
    if member.flag_bits & _ENCRYPTED:
        raise UnusableInput(
            f"{zip_name} is protected by a password. Zip the scan without one.",
            code="encrypted_zip",
        )
    if member.compress_type not in _MAX_RATIOS:
        raise UnusableInput(
            f"{zip_name} uses compression method {member.compress_type}. "
            "Zip the scan again with Deflate, or with no compression.",
            code="unsupported_zip_method",
        )


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Open a member for sequential reading. Its checksum is compared at its end."""
    if member.compress_type == _DEFLATE64:
        return io.BufferedReader(_Deflate64Reader(_open_compressed(archive, member), member))
    return archive.open(member)


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Return a member's content, inflated by libdeflate. Raises if its size or CRC is wrong."""
    if member.compress_type == _DEFLATE64:
        with open_member(archive, member) as file:
            return file.read()
    with _open_compressed(archive, member) as file:
        content = file.read()
    if member.compress_type == zipfile.ZIP_DEFLATED:
        content = bytes(imagecodecs.deflate_decode(content, raw=True, out=member.file_size))
    if (len(content), imagecodecs.deflate_crc32(content)) != (member.file_size, member.CRC):
        raise zipfile.BadZipFile("its checksum is wrong")
    return content


def _open_compressed(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Open a member's compressed bytes, for which `zipfile` has no public call.

    This relies on a `zipfile` internal: it skips the CRC check of a `ZipInfo` without `CRC`. Both
    callers check the CRC themselves. It lets us read Deflate64 (`test_zip_variants_are_read`), and
    inflate a 512 x 512 slice with libdeflate in 1.0 ms, where `ZipFile.read` takes 2.7 ms.
    """
    stored = copy.copy(member)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, member.compress_size
    del stored.CRC
    return archive.open(stored)


class _Deflate64Reader(io.RawIOBase):
    """Windows Explorer uses this method for large archives, and `zipfile` lacks it."""

    def __init__(self, compressed: IO[bytes], member: zipfile.ZipInfo) -> None:
        import inflate64

        self._compressed, self._member = compressed, member
        self._inflater = inflate64.Inflater()
        self._pending = memoryview(b"")
        self._size = self._checksum = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        while not self._pending:
            if self._inflater.eof or not (data := self._compressed.read(_DEFLATE64_INPUT_BYTES)):
                if (self._size, self._checksum) != (self._member.file_size, self._member.CRC):
                    raise zipfile.BadZipFile("its checksum is wrong")
                return 0
            self._pending = memoryview(self._inflater.inflate(data))
            self._size += len(self._pending)
            self._checksum = zlib.crc32(self._pending, self._checksum)
            if self._size > self._member.file_size:
                raise zipfile.BadZipFile("it is larger than the zip's directory says")
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count

    def close(self) -> None:
        self._compressed.close()
        super().close()


def _make_damaged_error(name: str) -> UnusableInput:
    return UnusableInput(
        f"{name} is a damaged or incomplete zip. Zip the scan and send it again.",
        code="damaged_zip",
    )
