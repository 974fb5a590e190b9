"""Merging the result of a location prompt with the automatic one, whose QA reasons remain."""

from collections.abc import Iterator
from dataclasses import replace

from oncontour_core.imaging.prompts import LocationPrompt
from oncontour_core.report import Reason
from oncontour_models.inference.postprocessing import (
    BOX_TOLERANCE_MM,
    Finding,
    list_points_mm,
    measure_dice,
    measure_overlap_cc,
)

_MIN_MATCHING_DICE = 0.8
_MAX_TRUNCATED_FRACTION = 0.1


def restrict_findings(prompted: list[Finding], automatic: list[Finding]) -> list[Finding]:
    """Return the `prompted` findings, and the `automatic` ones that were dropped elsewhere.

    A contour that the prompt has barely changed gets no more confidence than it had without.
    """
    findings = []
    for finding in prompted:
        matches = [
            other
            for other in automatic
            if measure_dice(finding.mask, other.mask) >= _MIN_MATCHING_DICE
        ]
        confidence = min(match.confidence for match in [finding, *matches])
        findings.append(replace(finding, confidence=confidence))
    return findings + [
        finding
        for finding in automatic
        if finding.drop_reason and not _overlaps_any(finding, prompted)
    ]


def check_box_truncation(
    location: LocationPrompt, prompted: list[Finding], automatic: list[Finding]
) -> Iterator[Reason]:
    """Yield a reason for each `automatic` lesion of which a box has cut off a large part."""
    for finding in automatic:
        fraction = location.excludes_points(
            list_points_mm(finding.mask), tolerance_mm=BOX_TOLERANCE_MM
        ).mean()
        if fraction > _MAX_TRUNCATED_FRACTION and _overlaps_any(finding, prompted):
            yield Reason(
                code="cut_by_hint",
                message=f"The hint cuts off {fraction * finding.mask.volume_cc:.1f} cc that the "
                "model takes for the same lesion. Check that the tumour ends there.",
            )


def _overlaps_any(finding: Finding, others: list[Finding]) -> bool:
    return any(measure_overlap_cc(finding.mask, other.mask) for other in others)
