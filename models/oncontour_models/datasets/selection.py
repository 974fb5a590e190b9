"""Which series and ROIs of a data set are a model's inputs and structures."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from oncontour_core.imaging.dicom.series_selection import SeriesPattern
from oncontour_core.imaging.structures.gtv import GtvRule
from oncontour_core.imaging.structures.roi import match_roi_names
from oncontour_core.imaging.structures.target_names import TargetKind, parse_target_name
from oncontour_models.bundles.manifest import InputSpec, Task


@dataclass(frozen=True)
class CaseSelection:
    """`modality`, `series` and `rois` describe the first input and the first structure."""

    directory: Path
    modality: str
    rois: tuple[str, ...] = ()
    """Names or patterns. In each case the first that matches anything gives the label."""
    ignored: tuple[str, ...] = ()
    """Patterns of the ROIs that count neither for nor against a prediction."""
    series: str | None = None
    patient_aliases: dict[str, str] = field(default_factory=dict)
    patient_pattern: re.Pattern[str] | None = None
    gtv_rule: GtvRule = field(default_factory=GtvRule)
    """Finds the GTV of a DICOM case if `rois` is empty."""
    additional_inputs: tuple[InputSpec, ...] = ()
    additional_rois: tuple[tuple[str, ...], ...] = ()
    """The patterns of each further structure. What they match is never part of the first."""
    default_label_names: tuple[str, ...] = ()
    """Looked up in `dataset.json` for the first structure if `rois` is empty."""

    @classmethod
    def from_task(
        cls,
        directory: Path,
        task: Task,
        *,
        rois: Sequence[str] = (),
        ignored: Sequence[str] = (),
        series: str | None = None,
    ) -> Self:
        """Select the inputs and structures of `task` in `directory`.

        Each of `rois` is a pattern for the first structure, or `STRUCTURE=PATTERN`. Of several
        structures, one with no pattern is found by its name. `series` replaces the selector of
        the first input.
        """
        first, *others = task.structures
        patterns: dict[str, list[str]] = {name: [] for name in task.structures}
        for text in rois:
            name, _, pattern = text.partition("=")
            if pattern and name in patterns:
                patterns[name].append(pattern)
            else:
                patterns[first].append(text)
        if others and not patterns[first] and parse_target_name(first).kind > TargetKind.TUMOUR:
            patterns[first] = [first]  # the GTV rule would find another structure
        return cls(
            directory,
            task.modality,
            tuple(patterns[first]),
            tuple(ignored),
            series or task.inputs[0].series,
            additional_inputs=task.inputs[1:],
            additional_rois=tuple(tuple(patterns[name]) or (name,) for name in others),
            default_label_names=(first,) if others else (),
        )

    def select_ignored_names(
        self, names: Collection[str], label_names: Collection[str]
    ) -> tuple[str, ...]:
        """Return the `names` that match a pattern of `ignored` and are not in `label_names`."""
        matched = {name for pattern in self.ignored for name in match_roi_names(names, [pattern])}
        return tuple(sorted(matched - set(label_names)))


def matches_selector(selector: str | None, names: Collection[str]) -> bool:
    """Return whether the pattern `selector` matches any of a series' `names`. None matches all."""
    return not selector or SeriesPattern(selector).matches(names)
