"""For each input limit, a valid scan that meets it or, with `exceed_limit`, just exceeds it.

Each is written into `directory`. The large files are sparse.
"""

import struct
import zipfile
import zlib

from pydicom import uid

from oncontour_core.imaging.dicom.encoding import encode_file
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.limits import DEFAULT_LIMITS
from tests.support import scans

MIB = 2**20


def write_max_file_count(directory, exceed_limit):
    slices = _make_slices()
    extra_count = DEFAULT_LIMITS.files - len(slices) - 1 + exceed_limit  # the zip is one too
    return _write_zip(
        directory, scans.name_files(slices) | {f"{n}.txt": b"" for n in range(extra_count)}
    )


def write_max_file_size(directory, exceed_limit):
    _write_sparse_file(directory / "viewer.exe", b"", DEFAULT_LIMITS.file_bytes + exceed_limit)
    return scans.write_directory(_make_slices(), directory)


def write_max_unpacked_size(directory, exceed_limit):
    scans.write_directory(_make_slices(), directory)
    remaining_bytes = DEFAULT_LIMITS.unpacked_bytes - sum(
        path.stat().st_size for path in directory.iterdir()
    )
    for number in range(4):
        _write_sparse_file(
            directory / f"{number}.bin", b"", (remaining_bytes + exceed_limit + number) // 4
        )
    return directory


def write_max_zip_depth(directory, exceed_limit):
    content = _make_slices()
    for _ in range(DEFAULT_LIMITS.nesting - 1 + exceed_limit):
        content = {"inner.zip": scans.encode_zip(content)}
    return _write_zip(directory, content)


def write_max_voxel_count(directory, exceed_limit):
    rows, columns = 11_000, 10_000 + exceed_limit
    slices = ct_slices(scans.make_noise_image(slice_count=DEFAULT_LIMITS.voxels // (rows * 10_000)))
    for number, dataset in enumerate(
        scans.set_attributes(slices, Rows=rows, Columns=columns, PixelData=None)
    ):
        start = encode_file(dataset) + _encode_element_header(
            0x7FE0_0010, b"OW", size := rows * columns * 2
        )
        _write_sparse_file(directory / f"{number}.dcm", start, len(start) + size)
    return directory


def write_max_zip_directory(directory, exceed_limit):
    path = _write_zip(directory, _make_slices())
    with zipfile.ZipFile(path, "a") as archive:
        remaining_bytes = (
            32 * MIB + exceed_limit - sum(46 + len(name) for name in archive.namelist())
        )
        for number in range(512):
            entry = zipfile.ZipInfo(f"{number:03}/")
            entry.comment = bytes((remaining_bytes + number) // 512 - 50)
            archive.writestr(entry, b"")
    return path


def write_max_header(directory, exceed_limit):
    """The first tag after the header must also be within the limit."""
    first, *others = _make_slices()
    first.add_new(0x0019_1001, "OB", b"")
    remaining_bytes = 32 * MIB - encode_file(first).index(b"\xe0\x7f\x10\0") - 12
    first[0x0019_1001].value = bytes(remaining_bytes + 14 * exceed_limit)
    return _write_zip(directory, [first, *others])


def write_max_item_count(directory, exceed_limit):
    first, *others = map(encode_file, _make_slices())
    item, end = (struct.pack("<HHI", 0xFFFE, tag, 0) for tag in (0xE000, 0xE0DD))
    sequence = (
        _encode_element_header(0x0019_1001, b"SQ", 0xFFFF_FFFF)
        + item * (250_000 + 200 * exceed_limit)
        + end
    )
    offset = first.index(b"\x20\0\x0d\0UI")
    return _write_zip(directory, [first[:offset] + sequence + first[offset:], *others])


def write_max_trailing_bytes(directory, exceed_limit):
    first, *others = _make_slices()
    size = 2 * (len(first.PixelData) + 32 * MIB) + exceed_limit
    start = encode_file(first)
    _write_sparse_file(
        directory / "first",
        start + _encode_element_header(0xFFFC_FFFC, b"OB", size - len(start) - 12),
        size,
    )
    return scans.write_directory(others, directory)


def write_max_structure_set(directory, exceed_limit):
    slices = _make_slices()
    start = encode_file(scans.make_hint_structure_set(slices, [(31, -120, -407)]))
    _write_sparse_file(directory / "RS", start, 512 * MIB + exceed_limit)
    return scans.write_directory(slices, directory)


def write_max_inflated_small(directory, exceed_limit):
    return _write_deflated(directory, 16 * MIB + exceed_limit, 0)


def write_max_inflation_ratio(directory, exceed_limit):
    return _write_deflated(directory, 100 * MIB + exceed_limit, MIB)


def write_max_inflated_large(directory, exceed_limit):
    return _write_deflated(directory, 1024 * MIB + exceed_limit, 12 * MIB)


def _write_deflated(directory, inflated_bytes, file_bytes):
    first, *others = _make_slices()
    content_explicit = encode_file(first)
    first.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    meta, body = _split_file_meta(encode_file(first))[0], _split_file_meta(content_explicit)[1]
    deflater, remaining_bytes = zlib.compressobj(1, wbits=-15), inflated_bytes - len(body) - 12
    parts = [
        meta,
        deflater.compress(body + _encode_element_header(0xFFFC_FFFC, b"OB", remaining_bytes)),
    ]
    parts += [
        deflater.compress(bytes(min(remaining_bytes - n, MIB)))
        for n in range(0, remaining_bytes, MIB)
    ]
    content = b"".join([*parts, deflater.flush()]).ljust(file_bytes, b"\0")
    return scans.write_directory([content, *others], directory)


def _split_file_meta(content):
    start = 144 + struct.unpack_from("<I", content, 140)[0]
    return content[:start], content[start:]


def _make_slices():
    return ct_slices(scans.make_noise_image(slice_count=3))


def _encode_element_header(tag, vr, length):
    return struct.pack("<HH2s2xI", *divmod(tag, 2**16), vr, length)


def _write_sparse_file(path, start, size):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)


def _write_zip(directory, content):
    (directory / "scan.zip").write_bytes(scans.encode_zip(content))
    return directory / "scan.zip"
