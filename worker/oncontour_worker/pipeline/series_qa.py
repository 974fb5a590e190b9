"""QA checks on a series' headers and history."""

import re
from collections.abc import Iterator

from oncontour_core.imaging.dicom.completeness import (
    SlicePosition,
    describe_late_start,
    describe_sparse_slices,
)
from oncontour_core.imaging.dicom.files import translate_parse_errors
from oncontour_core.imaging.dicom.series import Series
from oncontour_core.report import ModelIdentity, Reason
from oncontour_worker.pipeline.measurements import measure_length_mm

_PROJECTION_TEXT = re.compile(
    r"(?<![a-z])(t|thin|thick|slab|ax|cor|sag)?(mip|m(in|ax)[-_ ]?ip)s?(?![a-z])"
    r"|(?<![a-z])m(ax|in)(imum)?[-_ .]*intensity",
    re.IGNORECASE,
)
_PROJECTION_IMAGE_TYPE = re.compile(r"\b(MAXIMUM|MINIMUM)\b")  # PS3.3 C.8.16.1.4
_LENGTH_TOLERANCE_STEPS = 0.9


def check_completeness(
    series: Series, *, earlier_length_mm: float, are_ends_checked: bool
) -> Iterator[Reason]:
    """Yield `incomplete_series` if there is evidence of missing slices.

    `earlier_length_mm` is the length of the same series in an earlier job, or 0. If
    `are_ends_checked` against the anatomy, the first instance number is no evidence.
    """
    positions = [SlicePosition.from_frame(frame) for frame in series.frames]
    evidence = [describe_sparse_slices(positions)]
    if not are_ends_checked:
        evidence.append(describe_late_start(positions))
    length_mm = measure_length_mm(series.grid)
    if earlier_length_mm - length_mm > _LENGTH_TOLERANCE_STEPS * length_mm / (len(positions) - 1):
        evidence.append(
            f"The series spans {length_mm:.0f} mm, and spanned {earlier_length_mm:.0f} mm before."
        )
    if sentences := " ".join(filter(None, evidence)):
        message = f"Slices may be missing. {sentences} Send the complete series."
        yield Reason(code="incomplete_series", message=message)


def check_projection(series: Series) -> Iterator[Reason]:
    """Yield `intensity_projection` if the headers name a maximum or minimum projection."""
    file = series.frames[0].file
    with translate_parse_errors(file.source.name):
        image_type, derivation = (
            str(file.header.get(keyword) or "")
            for keyword in ("ImageType", "DerivationDescription")
        )
    text = f"{image_type} {derivation} {series.description}"
    if _PROJECTION_IMAGE_TYPE.search(image_type) or _PROJECTION_TEXT.search(text):
        message = (
            "The series is a maximum or minimum intensity projection (MIP or MinIP), which "
            "enlarges or shrinks a tumour. The contour is not its GTV."
        )
        yield Reason(code="intensity_projection", message=message)


def check_model(model: ModelIdentity, acknowledged_sha256: str | None) -> Iterator[Reason]:
    """Yield `model_changed` if the route has acknowledged another model than `model`."""
    if acknowledged_sha256 not in (None, model.sha256):
        message = (
            f"The route's model has changed to {model.name} {model.version}, which has not been "
            "acknowledged. Commission it, then acknowledge it under Models and routes."
        )
        yield Reason(code="model_changed", message=message)
