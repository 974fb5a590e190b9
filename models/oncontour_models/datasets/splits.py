"""Splitting patients into training and validation sets, with no patient in both."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping

Strata = Mapping[str, tuple[str, float]]
"""Each patient's kind of case, and tumour volume. Folds are stratified by both."""


def select_validation_patients(patients: Strata, fraction: float, seed: int) -> list[str]:
    """Return `fraction` of each kind of patient: one from each of equal strata of volume."""
    chosen = []
    for group in _group_by_kind(patients):
        count = min(round(fraction * len(group)), len(group) - 1)
        for part in range(count):
            stratum = group[part * len(group) // count : (part + 1) * len(group) // count]
            chosen.append(_shuffle(stratum, seed)[0])
    return sorted(chosen)


def make_stratified_folds(patients: Strata, count: int, seed: int) -> list[list[str]]:
    """Return the validation patients of `count` folds, balanced by kind and by volume."""
    ordered = [patient for group in _group_by_kind(patients) for patient in group]
    folds: list[list[str]] = [[] for _ in range(count)]
    for start in range(0, len(ordered), count):
        for fold, patient in zip(
            folds, _shuffle(ordered[start : start + count], seed), strict=False
        ):
            fold.append(patient)
    return [sorted(fold) for fold in folds]


def _group_by_kind(patients: Strata) -> list[list[str]]:
    groups = defaultdict(list)
    for patient in sorted(patients, key=lambda name: (patients[name], name)):
        groups[patients[patient][0]].append(patient)
    return list(groups.values())


def _shuffle(patients: list[str], seed: int) -> list[str]:
    return sorted(patients, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
