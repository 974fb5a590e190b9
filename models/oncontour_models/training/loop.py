"""Running a trainer to the end of its schedule, with validations and a checkpoint every minute."""

import ctypes
import math
import platform
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from oncontour_core.files import replace_atomically
from oncontour_models.evaluation.scores import Score, average_by_patient
from oncontour_models.training.cases import TrainingCase
from oncontour_models.training.recipe import Recipe
from oncontour_models.training.trainer import Trainer

_CHECKPOINT_INTERVAL_SECONDS = 60
_CHECKPOINT_INTERVAL_FRACTION = 0.1  # short runs save sooner
_MIN_STEPS_TO_COMPILE = 5000
_MIN_MINUTES_TO_COMPILE = {"cpu": 30, "cuda": 6}
_RECENT_STEPS = 100


@dataclass(frozen=True)
class TrainingProgress:
    """The state after a step. `loss` is the mean of the recent steps."""

    fraction: float
    steps: int
    seconds: float
    loss: float
    dice: float | None = None
    """Set on the step of a validation."""


@dataclass
class TrainingHistory:
    """The loop's own state, which is stored in the checkpoint."""

    seconds: float = 0
    """Of stepping."""
    validations: list[tuple[int, float]] = field(default_factory=list)
    """The step and the mean Dice."""
    best: dict[str, Tensor] | None = None


def run_training_loop(
    trainer: Trainer,
    checkpoint: Path,
    *,
    time_budget_minutes: float | None,
    validate: Callable[[], list[Score]],
    on_progress: Callable[[TrainingProgress], None],
) -> tuple[TrainingHistory, list[Score]]:
    """Train for the recipe's steps, or fit the schedule into `time_budget_minutes` if shorter.

    Resumes from `checkpoint` if it exists. Leaves the selected weights in `trainer.ema_network`,
    and returns the history and their scores.
    """
    disable_malloc_trim()
    context, schedule = trainer.distributed, trainer.recipe.schedule
    steps = compute_step_count(trainer.recipe, trainer.sampler.cases, context.world_size)
    history, scores = TrainingHistory(), None
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=context.device, weights_only=True)
        trainer.load_state_dict(state["trainer"])
        history = TrainingHistory(**state["history"])

    def compute_progress() -> float:
        return min(
            max(
                trainer.step_count / steps,
                history.seconds / (60 * time_budget_minutes) if time_budget_minutes else 0,
            ),
            1,
        )

    saved_seconds, saved_progress, first_step = (
        history.seconds,
        compute_progress(),
        trainer.step_count,
    )
    while (progress := compute_progress()) < 1:
        started = time.monotonic()
        trainer.step(progress)
        if trainer.step_count > first_step + 1:  # the first may have had to compile
            history.seconds += context.all_gather(time.monotonic() - started)[0]
        dice = None
        if (
            int(compute_progress() * schedule.validation_count)
            > int(progress * schedule.validation_count)
            and context.is_main_process
        ):
            scores = validate()
            dice = _record_validation(history, trainer, scores)
        if (
            history.seconds >= saved_seconds + _CHECKPOINT_INTERVAL_SECONDS
            or compute_progress() >= min(saved_progress + _CHECKPOINT_INTERVAL_FRACTION, 1)
        ):
            state = {"trainer": trainer.state_dict(), "history": asdict(history)}
            if context.is_main_process:
                with replace_atomically(checkpoint) as file:
                    torch.save(state, file)
            saved_seconds, saved_progress = history.seconds, compute_progress()
        if trainer.losses:
            loss = statistics.fmean(trainer.losses[-_RECENT_STEPS:])
            on_progress(
                TrainingProgress(
                    compute_progress(), trainer.step_count, history.seconds, loss, dice
                )
            )
    if history.best:
        trainer.ema_network.load_state_dict(history.best)
    if context.is_main_process and (history.best or scores is None):
        scores = validate()
    return history, scores or []


def compute_step_count(recipe: Recipe, cases: list[TrainingCase], world_size: int) -> int:
    """Return the schedule's steps, or those of its epochs over `world_size` processes."""
    schedule = recipe.schedule
    crop_count = sum(case.shape_zyx[0] for case in cases) if recipe.task.is_planar else len(cases)
    return schedule.steps or (schedule.epochs or 0) * math.ceil(
        crop_count / (schedule.batch_size * world_size)
    )


def should_compile(steps: int, minutes: float | None, device: torch.device) -> bool:
    """Return whether a run is long enough for `torch.compile`, and a C++ compiler is present."""
    return (
        steps >= _MIN_STEPS_TO_COMPILE
        and (minutes is None or minutes >= _MIN_MINUTES_TO_COMPILE[device.type])
        and shutil.which("g++") is not None
    )


def _record_validation(
    history: TrainingHistory, trainer: Trainer, scores: list[Score]
) -> float | None:
    if not (dices := average_by_patient(scores, "dice")):
        return None
    dice = statistics.fmean(dices.values())
    if trainer.recipe.schedule.weight_selection == "best" and all(
        dice > old for _, old in history.validations
    ):
        history.best = {
            key: value.clone() for key, value in trainer.ema_network.state_dict().items()
        }
    history.validations.append((trainer.step_count, dice))
    return dice


def disable_malloc_trim() -> None:
    """Keep glibc from returning freed tensors to the kernel, to be faulted in at each step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
