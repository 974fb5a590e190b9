"""An exponentially weighted moving average (EWMA) of ranks, with limits on it.

Dice and distances are skewed, and 20 cases estimate their deviation poorly. A case's rank among
earlier cases is uniform whatever the distribution, so the false-alarm rate does not depend on it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oncontour_core.imaging.geometry import Floats

REFERENCE_CASES = 100
"""The reference grows to this size, unless the baseline is larger."""
REFERENCE_LAG = 30
"""A case joins the reference this many cases later, so that a drop is detected before it joins."""

_EWMA_WEIGHT = 0.15


@dataclass(frozen=True)
class ChartedMetric:
    """An agreement metric's title and control limits."""

    title: str
    resolution: float
    """Values closer than this count partly as ties, so that a trivial change raises no alarm."""
    low_sigmas: float | None = None
    high_sigmas: float | None = None
    """A limit's distance in standard deviations of the trend. None where there is no limit."""


# By simulation, 3.1 sigma is exceeded within 100 cases in about 2.3 % of runs, and 3.6 in 0.2 %.
# The sum over the six limits is under 5 %, however the metrics are correlated.
CHARTED_METRICS = {
    "dice": ChartedMetric("Dice", 0.02, low_sigmas=3.1),
    "surface_dice_2mm": ChartedMetric("Surface Dice at 2 mm", 0.02, low_sigmas=3.6),
    "hd95_mm": ChartedMetric("HD95, mm", 1, high_sigmas=3.6),
    "added_path_length_mm": ChartedMetric("Added path length, mm", 20, high_sigmas=3.6),
    "volume_difference_cc": ChartedMetric("Volume difference, cc", 0.5, 3.6, 3.6),
}


@dataclass(frozen=True, eq=False)
class Trend:
    """Values are in the metric's unit. The limits are those that apply to the last case."""

    centre: float
    low: float | None
    high: float | None
    values: Floats
    is_out_of_limits: NDArray[np.bool_]
    """Like `values`, one for each case after the baseline."""


def compute_trend(values: Floats, metric: ChartedMetric, baseline_count: int) -> Trend:
    """Chart `values`, which are in order of arrival and start with `baseline_count` (2 or more).

    The reference is the baseline at first. It grows until the first alarm, and then stays, so that
    a lasting drop does not become the norm.
    """
    indices = np.arange(baseline_count, len(values))
    max_size = max(REFERENCE_CASES, baseline_count)
    sizes = np.clip(indices - REFERENCE_LAG, baseline_count, max_size)
    ranks, sigmas = _smooth_ranks(values, sizes, metric)
    is_out_of_limits = _exceeds_limits(ranks, sigmas, metric)
    if is_out_of_limits.any():
        sizes = np.minimum(sizes, sizes[is_out_of_limits.argmax()])
        ranks, sigmas = _smooth_ranks(values, sizes, metric)
        is_out_of_limits = _exceeds_limits(ranks, sigmas, metric)
    reference = values[: sizes[-1] if len(sizes) else baseline_count]
    # Before the first case, the limits that a long run would have.
    sigma = sigmas[-1] if len(sizes) else _compute_sigmas(np.array(np.inf), np.array(len(values)))
    knots = np.unique([reference - metric.resolution, reference + metric.resolution])
    knot_ranks = _compare_pairs(knots, reference, metric).mean(axis=1)

    def convert_limit(sigma_count: float | None, sign: int) -> float | None:
        if sigma_count is None:
            return None
        return float(np.interp(sign * sigma_count * sigma, knot_ranks, knots))

    return Trend(
        centre=float(np.interp(0, knot_ranks, knots)),
        low=convert_limit(metric.low_sigmas, -1),
        high=convert_limit(metric.high_sigmas, 1),
        values=np.interp(ranks, knot_ranks, knots),
        is_out_of_limits=is_out_of_limits,
    )


def _compare_pairs(values: Floats, reference: Floats, metric: ChartedMetric) -> Floats:
    """(values, reference): from -0.5 where the value is clearly lower, to 0.5."""
    return np.clip((values[:, None] - reference) / (2 * metric.resolution), -0.5, 0.5)


def _smooth_ranks(
    values: Floats, reference_sizes: NDArray[np.int_], metric: ChartedMetric
) -> tuple[Floats, Floats]:
    """The EWMA of the centred ranks of the last `len(reference_sizes)` values, and its sigmas."""
    if not (case_count := len(reference_sizes)):
        return np.empty(0), np.empty(0)
    pairs = _compare_pairs(values[-case_count:], values[: reference_sizes[-1]], metric)
    steps = np.arange(case_count)
    ranks = pairs.cumsum(axis=1)[steps, reference_sizes - 1] / reference_sizes
    weights = _EWMA_WEIGHT * (1 - _EWMA_WEIGHT) ** steps
    return np.convolve(ranks, weights)[:case_count], _compute_sigmas(steps + 1, reference_sizes)


def _compute_sigmas(case_counts: NDArray[np.number], reference_sizes: NDArray[np.int_]) -> Floats:
    """Mann and Whitney's variance for weighted cases, which includes the reference's own error."""
    decay = (1 - _EWMA_WEIGHT) ** case_counts.astype(float)
    squared_weights = _EWMA_WEIGHT / (2 - _EWMA_WEIGHT) * (1 - decay**2)
    variance = squared_weights * (1 + 1 / reference_sizes) + (1 - decay) ** 2 / reference_sizes
    return np.asarray(np.sqrt(variance / 12))


def _exceeds_limits(ranks: Floats, sigmas: Floats, metric: ChartedMetric) -> NDArray[np.bool_]:
    low, high = metric.low_sigmas or np.inf, metric.high_sigmas or np.inf
    return (ranks < -low * sigmas) | (ranks > high * sigmas)
