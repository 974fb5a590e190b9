"""The files that a run keeps beside its bundle. Unlike the bundle, they name patients."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from oncontour_core.errors import UnusableInput
from oncontour_core.files import write_atomically
from oncontour_core.imaging.geometry import Plane
from oncontour_core.validation import format_validation_error
from oncontour_models.bundles.manifest import Range, Statistic
from oncontour_models.inference.scan_statistics import compute_ranges
from oncontour_models.training.cases import CaseKind, TrainingCase
from oncontour_models.training.recipe import Recipe


class DataSummary(BaseModel):
    """Counts and ranges of the training data, for the card and the manifest."""

    patients: int
    kinds: dict[CaseKind, int]
    planes: tuple[Plane, ...]
    pixel_spacing_mm: tuple[float, float]
    slice_step_mm: tuple[float, float]
    tumour_cc: tuple[float, float]
    training_ranges: dict[Statistic, Range] = {}

    @classmethod
    def from_cases(cls, cases: list[TrainingCase]) -> Self:
        """Summarise `cases`, of which at least one must have a tumour."""
        scans = [case for case in cases if case.supports_random_crops]
        spacings = np.array([case.scan_spacing_zyx_mm for case in scans])
        volumes = [case.tumour_cc for case in scans if case.tumour_cc]
        return cls(
            patients=len({case.patient for case in scans}),
            kinds=Counter(case.kind for case in cases if case.kind != CaseKind.PHANTOM),
            planes=sorted({case.plane for case in scans}),
            pixel_spacing_mm=(spacings[:, 1:].min(), spacings[:, 1:].max()),
            slice_step_mm=(spacings[:, 0].min(), spacings[:, 0].max()),
            tumour_cc=(min(volumes), max(volumes)),
            training_ranges=compute_ranges([case.statistics for case in scans]),
        )


class TrainingPlan(BaseModel):
    """The content of `plan.json`: what a run trains, and on which cases."""

    model_config = ConfigDict(serialize_by_alias=True)

    recipe: Recipe
    started_from: str | None
    """The hash of the bundle that is fine-tuned."""
    data: DataSummary
    cases: list[str]
    """Each with its tumour's volume, so that another choice of ROI shows."""
    validation_patients: list[list[str]] = Field(alias="left_out")
    """The patients, for each fold."""

    def can_resume(self, other: Self, *, finished: bool) -> bool:
        """Return whether this plan can continue the run of `other`.

        Settings that only serving reads may differ. So may the schedule, the mix and the
        augmentation, unless a fold is `finished`: it would ignore them.
        """
        return self._list_fixed_settings(finished) == other._list_fixed_settings(finished)

    def _list_fixed_settings(self, finished: bool) -> list[object]:
        recipe, task = self.recipe, self.recipe.task
        return [
            (self.started_from, self.cases, self.validation_patients),
            (recipe.network, recipe.network_options, recipe.seed, recipe.schedule.optimiser),
            (task.site, task.spacing_zyx_mm, task.window_zyx, task.inputs, task.class_count),
            (recipe.schedule, recipe.mix, recipe.augmentation) if finished else None,
        ]


class FoldResult(BaseModel):
    """The content of a finished fold's `result.json`."""

    steps: int
    minutes: float
    device: str
    calibration_points: list[tuple[float, float]]
    """A lesion's mean probability, and its Dice."""


@dataclass(frozen=True)
class RunDirectory:
    """The paths and JSON files of one stage's run."""

    path: Path

    @classmethod
    def from_path(cls, bundle_or_run: Path) -> Self:
        """Return the run at `bundle_or_run`, or else the one beside that bundle (`NAME.run`)."""
        path = bundle_or_run.absolute()
        return cls(path if (path / "plan.json").exists() else path.with_name(f"{path.name}.run"))

    @property
    def example_path(self) -> Path:
        """One window, on which the exported files are checked."""
        return self.path / "example.npz"

    @property
    def refiner(self) -> "RunDirectory":
        """The second stage's run, which has the same layout."""
        return RunDirectory(self.path / "refiner")

    @property
    def is_finished(self) -> bool:
        """Whether every fold of this stage is trained."""
        if not (self.path / "plan.json").exists():
            return False
        return all(map(self.read_fold_result, range(len(self.read_plan().validation_patients))))

    def get_fold_directory(self, fold: int) -> Path:
        """Return the directory of `fold`, which counts from 0."""
        return self.path / f"fold-{fold}"

    def read_plan(self) -> TrainingPlan:
        """Read `plan.json`. Raises `UnusableInput` if it is absent or invalid."""
        path = self.path / "plan.json"
        try:
            return TrainingPlan.model_validate_json(path.read_bytes())
        except OSError as error:
            raise UnusableInput(
                f"{self.path} holds no training run: {error.strerror}.", code="run_not_found"
            ) from error
        except ValidationError as error:
            raise UnusableInput(
                f"{path}: {format_validation_error(error)}", code="invalid_plan"
            ) from error

    def write_plan(self, plan: TrainingPlan) -> None:
        """Write `plan.json`. Raises `UnusableInput` if `plan` cannot resume a started run."""
        has_started, finished = (
            any(self.path.glob(f"fold-*/{name}")) for name in ("*.pt", "result.json")
        )
        if has_started and not plan.can_resume(self.read_plan(), finished=finished):
            raise UnusableInput(
                f"{self.path} is from a run with other settings or cases. "
                "Delete it to start again, or choose another --out.",
                code="run_mismatch",
            )
        if not has_started:
            self.example_path.unlink(missing_ok=True)  # the window may have changed
        write_atomically(self.path / "plan.json", plan.model_dump_json(indent=2).encode())

    def read_fold_result(self, fold: int) -> FoldResult | None:
        """Return the result of `fold`, or None until it is finished."""
        path = self.get_fold_directory(fold) / "result.json"
        return FoldResult.model_validate_json(path.read_bytes()) if path.exists() else None
