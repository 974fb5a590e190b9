"""Checks of a scan against a model's input constraints."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from oncontour_core.errors import InputTooLargeError, UnusableInput
from oncontour_core.imaging.geometry import Grid
from oncontour_core.report import Reason
from oncontour_models.bundles.manifest import InputSpec, ModelMetadata, Range
from oncontour_models.inference.anatomy import Anatomy
from oncontour_models.inference.preprocessing import make_model_grid

MAX_PREPROCESSED_VOXELS = 250_000_000
"""Summed over a model's inputs."""

_MIN_COVERED_FRACTION = 0.9  # of the body in the first input


def check_layout(scan_grid: Grid, model: ModelMetadata) -> None:
    """Raise `UnusableInput` for an unsupported plane, pixel spacing or extent of the first input.

    This needs only the headers, so it runs before any pixel is decoded.
    """
    task = model.task
    if scan_grid.plane not in task.validity.planes:
        raise UnusableInput(
            f"The slices are {scan_grid.plane}, and the model {model.name} has seen only "
            f"{' and '.join(task.validity.planes)} ones. Send such a series.",
            code="unsupported_plane",
        )
    allowed = task.validity.pixel_spacing_mm
    _check_range("pixel_spacing", scan_grid.spacing_zyx_mm[1:], allowed, model)
    voxel_count = len(task.inputs) * math.prod(make_model_grid(scan_grid, task).shape_zyx)
    if voxel_count > MAX_PREPROCESSED_VOXELS:
        extent = " × ".join(f"{mm:.0f}" for mm in np.ptp(scan_grid.compute_corners_mm(), axis=0))
        raise InputTooLargeError(
            f"The scan spans {extent} mm, which is more than {MAX_PREPROCESSED_VOXELS:,} voxels at "
            "the model's spacing. Check its spacing and positions, or send a shorter scan.",
            code="model_grid_too_large",
        )


def check_content(scan_grid: Grid, anatomy: Anatomy, model: ModelMetadata) -> None:
    """Raise `UnusableInput` for the wrong anatomy or an unsupported slice step.

    The anatomy comes from the pixels, since Body Part Examined and descriptions are often wrong.
    """
    anatomy.validate(model.name)
    # After the anatomy, or the message for a head in thick slices would ask for thinner ones.
    steps_mm = np.diff(scan_grid.origins_mm @ scan_grid.normal)
    allowed = model.task.validity.slice_step_mm
    _check_range("slice_step", (steps_mm.max(), np.median(steps_mm)), allowed, model)


def check_input_coverage(spec: InputSpec, input_grid: Grid, anatomy: Anatomy) -> Iterator[Reason]:
    """Yield a reason if an additional input omits much of the body that the first one shows."""
    body = anatomy.body
    indices = input_grid.patient_to_index(body.grid.index_to_patient(np.argwhere(body.voxels)))
    is_covered = ((indices >= -1) & (indices <= input_grid.shape_zyx)).all(axis=1)
    if is_covered.size and (fraction := is_covered.mean()) < _MIN_COVERED_FRACTION:
        yield Reason(
            code="input_partial_coverage",
            message=f"The series of the model's input {spec.name!r} covers {100 * fraction:.0f} % "
            "of the scanned body. A tumour outside it may be missed.",
        )


def _check_range(
    quantity: str, values_mm: Iterable[float], allowed: Range, model: ModelMetadata
) -> None:
    for value_mm in values_mm:
        if round(value_mm, 2) not in allowed:
            raise UnusableInput(
                f"The {quantity.replace('_', ' ')} is {value_mm:.2f} mm, and the model "
                f"{model.name} takes {allowed.low:g} to {allowed.high:g} mm. Send a reconstruction "
                "in that range.",
                code=f"{quantity}_out_of_range",
            )
