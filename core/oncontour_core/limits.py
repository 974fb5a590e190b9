"""How large an input may be. A 2,000-slice CT is about 1 GiB and 0.5 billion voxels."""

from pydantic import PositiveInt

from oncontour_core.validation import StrictModel

GIB = 2**30


class Limits(StrictModel):
    """The maximum size of one input: bytes, files, zip depth and voxels."""

    upload_bytes: PositiveInt = 4 * GIB
    unpacked_bytes: PositiveInt = 16 * GIB
    file_bytes: PositiveInt = 4 * GIB
    files: PositiveInt = 50_000
    nesting: PositiveInt = 3
    """The maximum depth of nested zips, counting the outermost."""
    voxels: PositiveInt = 2_200_000_000


DEFAULT_LIMITS = Limits()


def format_bytes(byte_count: int) -> str:
    """Return a size for messages: in GiB from 1 GiB, otherwise in bytes."""
    return f"{byte_count / GIB:.4g} GiB" if byte_count >= GIB else f"{byte_count:,} bytes"
