import numpy as np
import pytest

from oncontour_core.imaging.geometry import Grid, Image
from oncontour_models.inference.preprocessing import preprocess_scan
from oncontour_models.inference.runtime import Runtime
from oncontour_models.inference.scan_statistics import compute_ranges
from oncontour_models.inference.segmenter import Segmenter
from tests.support import models


def make_scan(*, width_mm=160, field_of_view_mm=240, core=1000, gain=1, outside=0):
    grid = Grid.axial((20, 60, 60), (0, 0, 0), (5, field_of_view_mm / 60, field_of_view_mm / 60))
    radii_mm = np.linalg.norm(grid.compute_slice_points_mm(0)[..., :2], axis=-1)
    plane = np.select([radii_mm < width_mm / 3, radii_mm < width_mm / 2], [core, 1000], 0)
    return Image(np.tile(gain * plane + outside, (20, 1, 1)).astype(np.float32), grid)


def predict_background(windows):
    return np.stack([windows[:, 0] + 9, windows[:, 1]], axis=1)


@pytest.mark.parametrize(
    ("modality", "changes", "is_flagged"),
    [
        ("MR", {}, False),
        ("MR", {"width_mm": 185, "gain": 7}, False),
        ("MR", {"width_mm": 340, "field_of_view_mm": 420}, True),
        ("MR", {"width_mm": 70}, True),
        ("MR", {"core": 150}, True),
        ("CT", {"core": 1040}, False),
        ("CT", {"core": 200}, True),
    ],
)
def test_scan_far_from_training_cases_is_flagged(modality, changes, is_flagged):
    task = {"modality": modality, "site": "head", "window_zyx": (32, 64, 64)}
    task["z_score"], outside = ("body", 0) if modality == "MR" else ("none", -1000)
    model = models.make_model_metadata(**task)
    cases = [make_scan(width_mm=width_mm, outside=outside) for width_mm in (150, 170)]
    ranges = compute_ranges([preprocess_scan(case, model.task).statistics for case in cases])
    model = models.make_model_metadata(
        **task, validity=dict(model.task.validity) | {"training_ranges": ranges}
    )
    segmenter = Segmenter(model, Runtime(predict_background, "f32"))
    result = segmenter.segment_scan(make_scan(**changes, outside=outside))
    assert [reason.code for reason in result.qa_reasons] == ["unlike_training_data"] * is_flagged
