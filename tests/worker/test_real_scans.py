"""The floor that the shipped model must keep on the planning CTs. Nothing is tuned on them."""

import numpy as np
import pytest

import oncontour
from oncontour_core.imaging.structures.reading import read_rois
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.datasets.selection import CaseSelection
from oncontour_models.evaluation.scores import score_case
from oncontour_models.inference.postprocessing import Finding
from tests.support.environment import SHARED_DATA


@pytest.mark.shared
def test_written_contours_overlap_clinical_reference():
    directory, dices = SHARED_DATA / "lung-check", []
    for entry in discover_cases(CaseSelection(directory, "CT", ("GTV-1",), ("GTV*",))).entries:
        result = oncontour.segment(directory / f"{entry.patient}.zip")
        lesions = [Finding("", roi.mask, 1) for roi in read_rois(result.rtstruct, result.series)]
        dices.append(score_case(entry, entry.load_case(), lesions, 0).dice)
    assert len(dices) == 3
    assert min(dices) > 0
    assert np.mean(dices) >= 0.5
