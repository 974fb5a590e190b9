"""NIfTI files, whose patient space is RAS, to and from images and masks in LPS."""

import gzip
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.resampling import resample_mask
from oncontour_core.limits import DEFAULT_LIMITS

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # and its own inverse
_UNITS_MM = {1: 1000, 3: 0.001}  # metres and microns, by their codes; nibabel applies neither
_ROUNDING_MM = 0.101  # how far positions with one decimal can stray from an even grid
_SIZE_TOLERANCE = 0.01  # relative
_LABEL_TOLERANCE = 0.05
_MAX_REFINEMENT = 8


def read_nifti(path: Path) -> Image:
    """Read a NIfTI-1 volume as float32. Raises `UnusableInput` (`invalid_nifti`) if damaged."""
    with _open_nifti(path) as (file, stream):
        grid, voxels = _read_grid(file), file.get_fdata(dtype=np.float32)
        stream.seek(0, io.SEEK_END)  # nibabel stops short of where gzip compares its checksum
        return Image(voxels.T.reshape(grid.shape_zyx), grid)


def read_nifti_labels(path: Path) -> Image:
    """Read a label image, and round its values if all are within 0.05 of a whole number.

    Scaled integer storage and interpolation leave such values. Raises `UnusableInput` if the file
    is damaged or holds NaN or infinity.
    """
    image = read_nifti(path)
    values = np.unique(image.voxels[image.voxels != 0])
    if not np.isfinite(values).all():
        raise UnusableInput(
            f"{path.name} has values that are not numbers, so it is no mask.",
            code="non_finite_labels",
        )
    rounded = values.round()
    if rounded.any() and np.abs(values - rounded).max() <= _LABEL_TOLERANCE:
        return Image(image.voxels.round(), image.grid)
    return image


def read_nifti_grid(path: Path) -> Grid:
    """Read only the header, and return its grid. Raises as `read_nifti` does."""
    with _open_nifti(path) as (file, _):
        return _read_grid(file)


def _read_grid(file: nibabel.Nifti1Image) -> Grid:
    if len(file.shape) < 3 or math.prod(file.shape[3:]) > 1:
        raise ValueError(f"it has {len(file.shape)} dimensions, and a volume has 3")
    if math.prod(file.shape) > DEFAULT_LIMITS.voxels:
        raise ValueError(f"it has more than {DEFAULT_LIMITS.voxels:,} voxels")
    if not (np.isfinite(file.affine).all() and np.linalg.det(file.affine)):
        raise ValueError("its voxels have no size or no position")
    _check_voxel_size(file)
    unit_mm = _UNITS_MM.get(int(file.header["xyzt_units"]) % 8, 1)
    step_x, step_y, step_z, origin = (_RAS_TO_LPS @ file.affine)[:3].T * unit_mm
    x, y, z = file.shape[:3]
    return Grid.regular((z, y, x), origin, [step_z, step_y, step_x])


def _check_voxel_size(file: nibabel.Nifti1Image) -> None:
    """Raise `ValueError` if sform and pixdim disagree: libraries differ in which one they use."""
    header, columns = file.header, file.affine[:3, :3].T
    pixdim, lengths = header["pixdim"][1:4], np.linalg.norm(columns, axis=1)
    is_unset = not header["qform_code"] and np.isin(pixdim, (0, 1)).all()
    heights = 1 / np.linalg.norm(np.linalg.inv(columns), axis=0)  # less, under a tilted gantry
    agrees = np.isclose(pixdim, [lengths, heights], rtol=_SIZE_TOLERANCE).any(axis=0).all()
    if not (agrees or is_unset):
        sizes = [" x ".join(f"{size:.4g}" for size in size_xyz) for size_xyz in (lengths, pixdim)]
        raise ValueError(
            f"its sform gives voxels of {sizes[0]}, and its pixdim gives {sizes[1]}. "
            "Correct the one that is wrong"
        )


@contextmanager
def _open_nifti(path: Path) -> Iterator[tuple[nibabel.Nifti1Image, io.BufferedIOBase]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            yield nibabel.Nifti1Image.from_stream(stream), stream
    except Exception as error:  # a damaged file surfaces as any of a dozen types
        raise UnusableInput(
            f"{path} cannot be read as NIfTI-1: {error}.", code="invalid_nifti"
        ) from error


def encode_nifti(mask: Mask, *, compressed: bool = True) -> bytes:
    """Return `mask` as a NIfTI-1 file, gzipped if `compressed`.

    NIfTI cannot hold uneven slice spacing, so such a mask is resampled to its finest spacing.
    Spacing that is uneven only by rounding keeps its slices.
    """
    if not _is_even(mask.grid):
        mask = resample_mask(mask, _make_even_grid(mask.grid))
    grid, affine = mask.grid, np.eye(4)
    affine[:3] = np.column_stack([*grid.steps_zyx_mm[::-1], grid.origins_mm[0]])
    file = nibabel.Nifti1Image(mask.voxels.view(np.uint8).T, _RAS_TO_LPS @ affine)
    file.set_sform(file.affine, code="scanner")
    file.header.set_xyzt_units("mm")
    content = file.to_bytes()
    return gzip.compress(content, compresslevel=1, mtime=0) if compressed else content


def _is_even(grid: Grid) -> bool:
    """Return whether the slices are evenly spaced, but for rounding or a tenth of a step."""
    even = np.linspace(grid.origins_mm[0], grid.origins_mm[-1], len(grid.origins_mm))
    tolerance_mm = max(_ROUNDING_MM, 0.1 * grid.spacing_zyx_mm[0])
    return np.allclose(grid.origins_mm, even, rtol=0, atol=tolerance_mm)


def _make_even_grid(grid: Grid) -> Grid:
    first, last = grid.origins_mm[[0, -1]]
    depths = grid.origins_mm @ grid.normal
    count = min(round(np.ptp(depths) / np.diff(depths).min()) + 1, _MAX_REFINEMENT * len(depths))
    origins = np.linspace(first, last, count)
    return Grid.from_slices(origins, grid.step_y_mm, grid.step_x_mm, grid.shape_yx)
