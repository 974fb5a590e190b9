"""The pipeline from DICOM files to a structure set and a report, for every interface."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from oncontour_core.imaging.dicom.pixels import has_lossy_compression
from oncontour_core.imaging.dicom.series import Series
from oncontour_core.imaging.geometry import Image, Mask
from oncontour_core.imaging.prompts import Prompt, format_near
from oncontour_core.imaging.structures.provenance import NO_LINEAGE, Lineage
from oncontour_core.imaging.structures.roi import (
    NONE_FOUND_CHECK_ROI_NAME,
    NONE_FOUND_ROI_NAME,
    Roi,
    format_lesion_name,
    union,
)
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_core.limits import DEFAULT_LIMITS, Limits
from oncontour_core.report import ModelIdentity, Qa, Reason, Report, Status, Structure
from oncontour_core.timing import ProgressCallback, StageTimer
from oncontour_models.bundles.manifest import Task
from oncontour_models.inference.anatomy import Anatomy
from oncontour_models.inference.postprocessing import Finding
from oncontour_models.inference.segmenter import SegmentationResult, Segmenter
from oncontour_worker.pipeline import measurements, series_qa
from oncontour_worker.pipeline.inputs import LoadedInput, load_inputs
from oncontour_worker.pipeline.qa import check_lesion, check_scan


@dataclass(frozen=True, eq=False)
class Result:
    """One scan's result. `series` and `image` are those of the model's first input."""

    report: Report
    rtstruct: bytes
    """The DICOM file."""
    rois: list[Roi]
    series: Series
    image: Image
    model: ModelIdentity

    @property
    def masks(self) -> dict[str, Mask]:
        """Each lesion by its ROI name, on the grid of `image`."""
        return {roi.name: union([roi], self.series.grid) for roi in self.rois if roi.mask}


def run_pipeline(
    path: Path,
    segmenter: Segmenter,
    *,
    series_selector: str | None = None,
    prompts: Sequence[Prompt] = (),
    limits: Limits = DEFAULT_LIMITS,
    lineage: Lineage = NO_LINEAGE,
    acknowledged_sha256: str | None = None,
    on_progress: ProgressCallback | None = None,
) -> Result:
    """Contour the files at `path`, on the series of the model's first input.

    `series_selector` selects that series. `lineage` describes the service's earlier jobs on it.
    A result of any model but `acknowledged_sha256`, if that is given, gets a QA reason. Raises
    `UnusableInput` if the files or `prompts` are at fault.
    """
    timer, model, task = StageTimer(on_progress), segmenter.identity, segmenter.task
    with timer.measure_stage("read"):
        inputs, prompts = load_inputs(
            path, segmenter.model, series_selector=series_selector, prompts=prompts, limits=limits
        )
    series, (scan, *additional_scans) = inputs[0].series, [loaded.image for loaded in inputs]
    segmentation = segmenter.segment_scan(
        scan, additional_scans=additional_scans, prompts=prompts, timer=timer
    )
    with timer.measure_stage("check"):
        series_reasons = [
            *_check_series(inputs, segmentation.anatomy, lineage),
            *series_qa.check_model(model, acknowledged_sha256),
        ]
        is_lossy = any(has_lossy_compression(loaded.series) for loaded in inputs)
        structures, qa = _assess_lesions(
            segmentation, task, scan, series_reasons, is_lossy=is_lossy
        )
    near = format_near(prompts)
    with timer.measure_stage("write"):
        rois = [
            _make_roi(structure, finding, task)
            for structure, finding in zip(structures, segmentation.lesions, strict=True)
        ] or [_make_empty_roi(qa)]
        notes = [f"Only the lesion at {near} was contoured."] if near else []
        notes += [reason.message for reason in qa.reasons]
        description = " ".join(["Drawn automatically; review before use.", *notes])
        revision = lineage.get_revision(has_contour=bool(structures))
        rtstruct = encode_rtstruct(series, rois, model, description=description, revision=revision)
    report = Report(
        status=Status.CONTOURED if structures else Status.NOTHING_FOUND,
        structures=structures,
        qa=qa,
        timing=timer.get_timings(),
        model=model,
        scan=measurements.describe_scan(series),
        inputs=[measurements.describe_input(loaded.spec.name, loaded.series) for loaded in inputs],
        hint=near,
    )
    return Result(report, rtstruct, rois, series, scan, model)


def _check_series(
    inputs: list[LoadedInput], anatomy: Anatomy, lineage: Lineage
) -> Iterator[Reason]:
    """Yield the header checks' reasons. Those of an additional input start with its name."""
    first, *others = inputs
    yield from series_qa.check_completeness(
        first.series,
        earlier_length_mm=lineage.earlier_length_mm,
        are_ends_checked=anatomy.checks_coverage,
    )
    yield from series_qa.check_projection(first.series)
    for other in others:
        for reason in (
            *series_qa.check_completeness(
                other.series, earlier_length_mm=0, are_ends_checked=False
            ),
            *series_qa.check_projection(other.series),
        ):
            yield Reason(code=reason.code, message=f"Input {other.spec.name!r}: {reason.message}")


def _assess_lesions(
    segmentation: SegmentationResult,
    task: Task,
    scan: Image,
    series_reasons: list[Reason],
    *,
    is_lossy: bool,
) -> tuple[list[Structure], Qa]:
    """Measure, check and name each lesion. A reason about the scan marks every lesion's name."""
    findings, anatomy = segmentation.lesions, segmentation.anatomy
    dropped = [
        measurements.describe_dropped_lesion(finding, anatomy) for finding in segmentation.dropped
    ]
    scan_reasons = [
        *series_reasons,
        *segmentation.qa_reasons,
        *check_scan(scan, anatomy, lesion_count=len(findings), dropped=dropped, is_lossy=is_lossy),
    ]
    structures, reasons = [], list(scan_reasons)
    lesion_counts: Counter[str] = Counter()
    for number, finding in enumerate(findings, start=1):
        lesion = measurements.describe_lesion(finding, anatomy)
        lesion_reasons = list(check_lesion(number, lesion, finding, scan, task))
        lesion_counts[finding.structure] += 1
        name = format_lesion_name(
            finding.structure,
            lesion_counts[finding.structure],
            needs_review=bool(lesion_reasons or scan_reasons),
        )
        structures.append(measurements.describe_structure(name, lesion, finding.mask, scan))
        reasons += lesion_reasons
    return structures, Qa(verdict="check" if reasons else "pass", reasons=reasons, dropped=dropped)


def _make_roi(structure: Structure, finding: Finding, task: Task) -> Roi:
    description = (
        f"{structure.side}, {structure.volume_cc:g} cc, confidence {structure.confidence:.2f}"
    )
    roi_type = task.get_roi_type(finding.structure)
    return Roi(structure.name, finding.mask, description, interpreted_type=roi_type)


def _make_empty_roi(qa: Qa) -> Roi:
    name = NONE_FOUND_CHECK_ROI_NAME if qa.reasons else NONE_FOUND_ROI_NAME
    sentences = ["No lesion was found. That does not rule one out."]
    return Roi(name, None, " ".join(sentences + [reason.message for reason in qa.reasons]))
