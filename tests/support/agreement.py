"""Simulated agreement of results with approved contours, for the control limits."""

import numpy as np

from oncontour_service.feedback.control_limits import CHARTED_METRICS, compute_trend


def draw_skewed_dice(rng, count):
    """Mean 0.80, deviation 0.09."""
    return rng.beta(16, 4, count)


def draw_dice_with_misses(rng, count):
    """One tumour in ten is missed or mostly missed."""
    misses = np.maximum(rng.uniform(-0.3, 0.3, count), 0)
    return np.where(rng.random(count) < 0.1, misses, draw_skewed_dice(rng, count))


def draw_dice_often_unedited(rng, count):
    """Two results in five are approved as they are."""
    return np.where(rng.random(count) < 0.4, 1, draw_dice_with_misses(rng, count))


DICE_DISTRIBUTIONS = {
    "normal": lambda rng, count: rng.normal(0.8, 0.05, count),
    "skewed": draw_skewed_dice,
    "misses": draw_dice_with_misses,
    "unedited": draw_dice_often_unedited,
}


def simulate_false_alarms(draw_dice, run_count, *, baseline_count=20, settled_count=0):
    """The fraction of runs in which any chart alarms in the 100 cases after `settled_count`.

    The measures are independent, which gives more false alarms than correlated ones.
    """
    rng, count, alarm_count = np.random.default_rng(0), baseline_count + settled_count + 100, 0
    for _ in range(run_count):
        values = {
            "dice": draw_dice(rng, count),
            "surface_dice_2mm": draw_dice(rng, count),
            "hd95_mm": rng.lognormal(1.8, 0.9, count),
            "added_path_length_mm": rng.lognormal(6, 1, count),
            "volume_difference_cc": 8 * rng.standard_t(2, count),
        }
        alarm_count += any(
            compute_trend(values[name], metric, baseline_count).is_out_of_limits[-100:].any()
            for name, metric in CHARTED_METRICS.items()
        )
    return alarm_count / run_count


def simulate_detection(draw_dice, run_count, *, drop, stable_count):
    """For each of the 30 cases after Dice falls by `drop`, the fraction of runs that alarmed."""
    rng, alarms = np.random.default_rng(0), []
    for _ in range(run_count):
        dice = draw_dice(rng, stable_count + 30)
        dice[stable_count:] = np.maximum(dice[stable_count:] - drop, 0)
        alarms.append(compute_trend(dice, CHARTED_METRICS["dice"], 20).is_out_of_limits[-30:])
    return np.logical_or.accumulate(alarms, axis=1).mean(axis=0)
