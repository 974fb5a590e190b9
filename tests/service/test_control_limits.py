import numpy as np
import pytest

from oncontour_service.feedback.control_limits import CHARTED_METRICS, compute_trend
from tests.support.agreement import (
    DICE_DISTRIBUTIONS,
    draw_dice_with_misses,
    draw_skewed_dice,
    simulate_detection,
    simulate_false_alarms,
)


@pytest.mark.parametrize("distribution", DICE_DISTRIBUTIONS)
def test_false_alarm_rate_is_under_5_percent_in_100_cases(distribution):
    assert simulate_false_alarms(DICE_DISTRIBUTIONS[distribution], 500) < 0.05


@pytest.mark.parametrize(("baseline_count", "settled_count"), [(3, 0), (20, 130)])
def test_false_alarm_rate_holds_for_small_baseline_and_later_cases(baseline_count, settled_count):
    counts = {"baseline_count": baseline_count, "settled_count": settled_count}
    assert simulate_false_alarms(draw_dice_with_misses, 400, **counts) < 0.05


@pytest.mark.parametrize(
    ("draw_dice", "drop", "stable_count", "case_count", "min_rate"),
    [
        (draw_skewed_dice, 0.2, 20, 10, 0.9),
        (draw_skewed_dice, 0.1, 100, 30, 0.85),
        (draw_dice_with_misses, 0.2, 100, 30, 0.95),
    ],
)
def test_drop_in_dice_is_detected(draw_dice, drop, stable_count, case_count, min_rate):
    rates = simulate_detection(draw_dice, 300, drop=drop, stable_count=stable_count)
    assert rates[case_count - 1] >= min_rate


def test_alarm_lasts_as_long_as_the_drop_and_agrees_with_the_drawn_limit():
    dice = draw_skewed_dice(np.random.default_rng(1), 330)
    dice[20:300] -= 0.4
    for count, expected in ((20, False), (22, False), (30, True), (300, True), (330, False)):
        trend = compute_trend(dice[:count], CHARTED_METRICS["dice"], 20)
        assert (
            trend.is_out_of_limits[-1:].any() == (trend.values[-1:] < trend.low).any() == expected
        )
        assert trend.low < trend.centre


def test_trivial_change_after_identical_cases_raises_no_alarm():
    dice = np.repeat([1, 0.995, 0.9], 40)
    is_out = compute_trend(dice, CHARTED_METRICS["dice"], 20).is_out_of_limits
    assert (is_out[:60].any(), is_out[-1]) == (False, True)


@pytest.mark.parametrize("change_cc", [-20, 20])
def test_volume_difference_has_limits_on_both_sides(change_cc):
    volumes_cc = np.random.default_rng(2).normal(0, 3, 35) + np.repeat([0, change_cc], [20, 15])
    assert compute_trend(volumes_cc, CHARTED_METRICS["volume_difference_cc"], 20).is_out_of_limits[
        -1
    ]
