"""Intervals over patients, and the tests that the lung paper compares networks with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import integrate, stats

Sample = Sequence[float]

_RESAMPLE_COUNT = 5000


@dataclass(frozen=True)
class SummaryStatistics:
    """The location and spread of one metric over patients."""

    count: int
    mean: float
    standard_deviation: float
    median: float
    interval: tuple[float, float] | None
    """95 % for the mean, by the percentile bootstrap. None for fewer than 3 values."""

    def __str__(self) -> str:
        interval = (
            " (95 % interval {:.2f} to {:.2f})".format(*self.interval) if self.interval else ""
        )
        return f"{self.mean:.2f}{interval}"


def summarise_sample(values: Sample) -> SummaryStatistics:
    """Return the summary of one or more `values`. The bootstrap is seeded."""
    interval = None
    if len(values) >= 3:
        bootstrap = stats.bootstrap(
            (values,), np.mean, n_resamples=_RESAMPLE_COUNT, method="percentile", rng=0
        )
        interval = (
            float(bootstrap.confidence_interval.low),
            float(bootstrap.confidence_interval.high),
        )
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else 0
    return SummaryStatistics(
        len(values), float(np.mean(values)), deviation, float(np.median(values)), interval
    )


def compute_normality_p(values: Sample) -> float:
    """Return the Kolmogorov-Smirnov p-value against the fitted normal, by simulation."""
    fit = stats.goodness_of_fit(stats.norm, values, statistic="ks", n_mc_samples=1999, rng=0)
    return float(fit.pvalue)


def compute_anova_p(groups: Sequence[Sample]) -> float:
    """Return the p-value of a one-way ANOVA."""
    return float(stats.f_oneway(*groups).pvalue)


def compute_dunnett_p(control: Sample, others: Sequence[Sample]) -> list[float]:
    """Return Dunnett's p-value for each of `others` against `control`."""
    return [float(p) for p in stats.dunnett(*others, control=control, rng=0).pvalue]


def compute_dunnett_t3_p(control: Sample, other: Sample, *, group_count: int) -> float:
    """Return the p-value of Welch's t, adjusted for all pairs of `group_count` groups."""
    welch, pair_count = stats.ttest_ind(control, other, equal_var=False), math.comb(group_count, 2)

    def compute_conditional_cdf(quantile: float) -> float:
        scale = math.sqrt(stats.chi2.ppf(quantile, welch.df) / welch.df)
        return math.erf(abs(welch.statistic) * scale / math.sqrt(2)) ** pair_count

    return max(1 - float(integrate.quad(compute_conditional_cdf, 0, 1, epsabs=1e-6)[0]), 0)


def compute_wilcoxon_p(control: Sample, other: Sample) -> float:
    """Return the p-value of Wilcoxon's signed-rank test on paired samples; 1 if they are equal."""
    return 1.0 if list(control) == list(other) else float(stats.wilcoxon(control, other).pvalue)
