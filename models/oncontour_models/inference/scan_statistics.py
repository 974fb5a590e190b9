"""A scan's field of view and intensities, compared with those of a model's training cases."""

from collections.abc import Iterator, Sequence

import numpy as np

from oncontour_core.imaging.geometry import Image, Mask
from oncontour_core.report import Reason
from oncontour_models.bundles.manifest import Range, Statistic, Task

Statistics = dict[Statistic, float]

_SIZE_TOLERANCE = 0.3  # of the nearer end of the range
_INTENSITY_TOLERANCES = {"CT": 150.0, "MR": 0.3}  # in HU, and in means of the body
_RANGE_TOLERANCE = 0.25  # of the range's width


def measure_statistics(coarse: Image, body: Mask, task: Task) -> Statistics:
    """Return the statistics of an axial image of raw intensities; none if `body` is empty.

    MR has no unit, so its percentiles are divided by the body's mean.
    """
    if not body.voxels.any():
        return {}
    values = coarse.voxels[body.voxels]
    scale = max(float(np.abs(values).mean()), 1e-6) if task.modality == "MR" else 1
    low, median, high = (np.percentile(values, (10, 50, 90)) / scale).tolist()
    x, y, z = np.ptp(coarse.grid.compute_corners_mm(), axis=0).tolist()
    width, depth, _ = np.ptp(body.compute_extent_mm(), axis=0).tolist()
    return {
        "field_of_view_x_mm": x,
        "field_of_view_y_mm": y,
        "field_of_view_z_mm": z,
        "body_width_mm": width,
        "body_depth_mm": depth,
        "intensity_p10": low,
        "intensity_p50": median,
        "intensity_p90": high,
    }


def compute_ranges(cases: Sequence[Statistics]) -> dict[Statistic, Range]:
    """Return the range of each statistic over `cases`, rounded outwards to 0.01."""
    ranges = {}
    for name in dict.fromkeys(name for case in cases for name in case):
        hundredths = [100 * case[name] for case in cases if name in case]
        low, high = np.floor(min(hundredths)), np.floor(max(hundredths)) + 1
        ranges[name] = Range(low=low / 100, high=high / 100)
    return ranges


def check_statistics(statistics: Statistics, task: Task) -> Iterator[Reason]:
    """Yield one reason if any statistic lies far outside the range that the manifest records."""
    outliers = []
    for name, expected in task.validity.training_ranges.items():
        value = statistics.get(name, expected.low)
        nearest = min(max(value, expected.low), expected.high)
        is_size = name.endswith("_mm")
        tolerance = _SIZE_TOLERANCE * nearest if is_size else _INTENSITY_TOLERANCES[task.modality]
        if abs(value - nearest) > max(tolerance, _RANGE_TOLERANCE * (expected.high - expected.low)):
            outliers.append(f"{name} is {value:.4g}, not {expected.low:.4g} to {expected.high:.4g}")
    if outliers:
        yield Reason(
            code="unlike_training_data",
            message=f"The scan is unlike the model's {task.site} training cases, and may show "
            f"other anatomy or another protocol: {'; '.join(outliers)}.",
        )
