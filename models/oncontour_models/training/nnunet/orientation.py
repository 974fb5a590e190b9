"""Which way the patient lies in the arrays that an nnU-Net model expects.

nnU-Net takes a file's axes as they are stored. Its prediction on a flipped reference is repeated
exactly by a bundle that flips every scan, so agreement alone proves nothing about orientation.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Grid, Image
from oncontour_core.imaging.nifti import read_nifti_grid
from oncontour_models.inference.preprocessing import DIRECTIONS, find_nearest_axes
from oncontour_models.training.nnunet.trained_model import TrainedModel

_ANISOTROPY_FACTOR = 1.5


def get_network_axes(trained: TrainedModel, grid: Grid) -> str:
    """Return the side of the patient towards which each network index rises for such a file."""
    letters = "SAR" if trained.reorients else _get_storage_axes(grid)
    return "".join(letters[axis] for axis in trained.transpose)


def check_orientation(
    trained: TrainedModel, reference: Grid, training_scans: Sequence[Path], *, mirrors: bool
) -> str:
    """Return the evidence that `reference` is oriented as the training data were.

    The headers of `training_scans` and of the folds' validation predictions show how those were
    stored. `mirrors` says whether the bundle averages over the mirrorings of training.
    Raises `UnusableInput` if the orientation differs, or matters and cannot be verified.
    """
    is_flip_invariant = mirrors and len(set(trained.mirror_axes)) == len(trained.patch)
    if not is_flip_invariant and _has_default_header(reference):
        raise UnusableInput(
            "The reference has a default header (origin 0 and unrotated axes), which does not say "
            "how the patient lies. Convert it from DICOM with its position and orientation.",
            code="default_header",
        )
    if trained.reorients:
        return "its reader turns every scan to RAS"
    axes = _get_storage_axes(reference)
    if paths := [*training_scans, *trained.validation_files]:
        known = sorted({_get_storage_axes(read_nifti_grid(path)) for path in paths})
        if axes not in known:
            raise UnusableInput(
                f"The reference is stored as {axes[::-1]}, and the training scans as "
                f"{' or '.join(letters[::-1] for letters in known)}, so the bundle would see every "
                "scan flipped or turned. Store the reference as they are, and predict again.",
                code="orientation_mismatch",
            )
        return f"stored as {axes[::-1]}, as in training (files compared: {len(paths)})"
    thick_axes = {
        _find_thick_axis(spacing)
        for spacing in (trained.median_spacing, reference.spacing_zyx_mm[trained.transpose])
    }
    if len(thick_axes - {None}) > 1:
        raise UnusableInput(
            "The reference's slices are stacked along another array axis than the training "
            "scans'. Store the reference as they are, or give one with --training-scan.",
            code="slice_axis_mismatch",
        )
    if not is_flip_invariant:
        raise UnusableInput(
            "This bundle tells flipped scans apart, and nothing shows how the training scans were "
            "stored. Give one of them with --training-scan, or keep fold_N/validation.",
            code="orientation_unverified",
        )
    return "averaged over all mirrorings, so a flip does not matter"


def reorder_as_scanner(image: Image) -> Image:
    """Return the same voxels at the same positions, with indices rising to head, back and left."""
    order, steps = _match_scanner_axes(image.grid)
    is_reversed = np.sum(steps * image.grid.steps_zyx_mm[order], axis=1) < 0
    voxels = np.flip(image.voxels.transpose(order), tuple(np.flatnonzero(is_reversed)))
    origin = image.grid.compute_corners_mm().mean(axis=0) - (np.array(voxels.shape) - 1) / 2 @ steps
    return Image(np.ascontiguousarray(voxels), Grid.regular(voxels.shape, origin, steps))


def _match_scanner_axes(grid: Grid) -> tuple[list[int], np.ndarray]:
    return find_nearest_axes(grid, np.array([DIRECTIONS[letter] for letter in "SPL"]))


def _get_storage_axes(grid: Grid) -> str:
    """In (z, y, x) order, which is the reverse of NIfTI's."""
    letters = [""] * 3
    for axis, step, pair in zip(*_match_scanner_axes(grid), ("SI", "PA", "LR"), strict=True):
        letters[axis] = pair[int(step @ grid.steps_zyx_mm[axis] < 0)]
    return "".join(letters)


def _has_default_header(grid: Grid) -> bool:
    is_unrotated = np.allclose(np.abs(grid.steps_zyx_mm[:, ::-1]), np.diag(grid.spacing_zyx_mm))
    return is_unrotated and not grid.origins_mm[0].any()


def _find_thick_axis(spacing_mm: Sequence[float] | np.ndarray) -> int | None:
    _, middle, largest = np.sort(spacing_mm)
    return int(np.argmax(spacing_mm)) if largest > _ANISOTROPY_FACTOR * middle else None
