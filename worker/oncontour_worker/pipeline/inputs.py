"""Selecting, checking and decoding the series of each of a model's inputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.pixels import read_pixels
from oncontour_core.imaging.dicom.series import Series, read_series
from oncontour_core.imaging.dicom.series_selection import SeriesPattern
from oncontour_core.imaging.dicom.sources import SourceFile, open_sources
from oncontour_core.imaging.geometry import Image
from oncontour_core.imaging.prompts import Prompt, Prompts, find_location
from oncontour_core.imaging.structures.reading import find_exported_hint
from oncontour_core.limits import Limits
from oncontour_models.bundles.manifest import InputSpec, ModelMetadata
from oncontour_models.inference.input_validation import check_layout

_MISSING_CODES = ("series_not_found", "modality_mismatch")
_AMBIGUOUS_CODES = ("ambiguous_series", "multiple_patients")
_MISMATCHES = {
    "StudyInstanceUID": ("study", "input_study_mismatch"),
    "FrameOfReferenceUID": ("frame of reference", "input_frame_of_reference_mismatch"),
}


@dataclass(frozen=True, eq=False)
class LoadedInput:
    """One of a model's inputs, with its series and that series' voxels."""

    spec: InputSpec
    series: Series
    image: Image


def load_inputs(
    path: Path,
    model: ModelMetadata,
    *,
    series_selector: str | None,
    prompts: Sequence[Prompt],
    limits: Limits,
) -> tuple[list[LoadedInput], Prompts]:
    """Return each of `model`'s inputs from the files at `path`, and the prompts that apply.

    `series_selector` replaces the first input's. A location in `prompts` replaces an `AI_HINT`
    among the files. Raises `UnusableInput`, with the input's name if the model has several.
    """
    specs = model.task.inputs
    patterns = [SeriesPattern(spec.series) if spec.series else None for spec in specs]
    selectors = [series_selector or patterns[0], *patterns[1:]]
    with open_sources(path, limits) as sources:
        selected: dict[str, Series] = {}
        for spec, selector in zip(specs, selectors, strict=True):
            try:
                series = _read_input_series(sources, spec, selector, limits)
            except UnusableInput as error:
                if len(specs) == 1:
                    raise
                raise _name_input(error, spec, selector, model) from error
            _check_matches_others(spec.name, series, selected)
            selected[spec.name] = series
        first, *others = selected.values()
        check_layout(first.grid, model)
        if location := find_location(prompts) or find_exported_hint(first):
            location.check_within_scan(first.grid)
            prompts = prompts if location in prompts else [location, *prompts]
        all_series = [_exclude_from_ignored(first, others), *others]
        inputs = [
            LoadedInput(spec, series, read_pixels(series))
            for spec, series in zip(specs, all_series, strict=True)
        ]
    return inputs, tuple(prompts)


def _read_input_series(
    sources: list[SourceFile], spec: InputSpec, selector: str | SeriesPattern | None, limits: Limits
) -> Series:
    series = read_series(
        sources, modalities=[spec.modality], series_selector=selector, limits=limits
    )
    series.identity.check_complete()
    return series


def _name_input(
    error: UnusableInput,
    spec: InputSpec,
    selector: str | SeriesPattern | None,
    model: ModelMetadata,
) -> UnusableInput:
    """Return `error` restated for one input of a model that has several."""
    criterion = f"{spec.modality} series" + (f" {str(selector)!r}" if selector else "")
    subject = f"The input {spec.name!r} of the model {model.name}"
    if error.code in _MISSING_CODES:
        names = ", ".join(other.name for other in model.task.inputs)
        return UnusableInput(
            f"{subject} is missing: there is no {criterion}. Upload the series of all its inputs "
            f"({names}) together. A job from C-STORE or STOW-RS holds only one series.",
            code="input_missing",
        )
    if error.code in _AMBIGUOUS_CODES:
        return UnusableInput(
            f"{subject} is ambiguous: there is more than one {criterion}. Send only one of them.",
            code="input_ambiguous",
        )
    return type(error)(f"{subject} cannot be read. {error}", code=error.code)


def _check_matches_others(name: str, series: Series, others: dict[str, Series]) -> None:
    """Require another series than each of `others`, of the same patient, study and frame."""
    for other_name, other in others.items():
        if keyword := series.identity.find_mismatch(other.identity):
            noun, code = _MISMATCHES.get(keyword, ("patient", "input_patient_mismatch"))
            raise UnusableInput(
                f"The series of the input {name!r} is of another {noun} than that of "
                f"{other_name!r} ({keyword} differs). Send series of one patient, study and frame "
                "of reference.",
                code=code,
            )
        if series.series_instance_uid == other.series_instance_uid:
            raise UnusableInput(
                f"The inputs {other_name!r} and {name!r} select the same series. Upload a series "
                "for each input together.",
                code="input_duplicate",
            )


def _exclude_from_ignored(first: Series, others: list[Series]) -> Series:
    """Return `first` without the files of `others` in its `ignored_file_counts`."""
    counts = Counter(first.ignored_file_counts)
    for other in others:
        counts[f"another {other.modality} series"] -= len({frame.file for frame in other.frames})
    return replace(first, ignored_file_counts=dict(+counts))
