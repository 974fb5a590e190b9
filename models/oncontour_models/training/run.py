"""Training every stage and fold of a recipe on an inventory of cases."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from oncontour_core.errors import UnusableInput
from oncontour_core.files import replace_atomically, write_atomically
from oncontour_models.bundles.bundle import Bundle
from oncontour_models.bundles.manifest import Calibration
from oncontour_models.datasets.entries import CaseEntry, CaseInventory
from oncontour_models.datasets.splits import make_stratified_folds, select_validation_patients
from oncontour_models.evaluation.case_evaluation import evaluate_case, score_refiner
from oncontour_models.evaluation.scores import SCORES_FILE, Score, read_scores, write_scores
from oncontour_models.inference.engines.torchscript import create_torch_runtime
from oncontour_models.inference.refiner import Refiner
from oncontour_models.inference.runtime import RuntimeSettings
from oncontour_models.inference.segmenter import Segmenter
from oncontour_models.training.cache import preprocess_cases
from oncontour_models.training.calibration import collect_calibration_points
from oncontour_models.training.cases import CaseKind, TrainingCase
from oncontour_models.training.curves import encode_curves
from oncontour_models.training.distributed import DistributedContext
from oncontour_models.training.loop import (
    TrainingProgress,
    compute_step_count,
    run_training_loop,
    should_compile,
)
from oncontour_models.training.recipe import Recipe
from oncontour_models.training.run_directory import (
    DataSummary,
    FoldResult,
    RunDirectory,
    TrainingPlan,
)
from oncontour_models.training.sampling.crop_sampler import CropSampler
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.trainer import Trainer
from oncontour_models.training.weights import load_trained_network, read_start_weights

_PHANTOM_COUNT = 16


class ProgressListener(Protocol):
    """Receives the progress of `train_model`."""

    def on_case_preprocessed(self, done_count: int, total_count: int, /) -> None: ...

    def on_fold_skipped(self, fold: int) -> None: ...

    def on_step(self, fold: int, progress: TrainingProgress) -> None: ...


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The choices of one `oncontour train` command that are no part of its recipe."""

    time_budget_minutes: float | None = None
    """For each fold."""
    fold_count: int | None = None
    only_fold: int | None = None
    only_stage: Literal["detector", "refiner"] | None = None
    initial_bundle: Bundle | None = None
    cache_directory: Path | None = None
    """Kept afterwards, unlike the run's own."""


def train_model(
    recipe: Recipe,
    inventory: CaseInventory,
    run: RunDirectory,
    options: TrainingOptions,
    context: DistributedContext,
    listener: ProgressListener,
) -> None:
    """Train each stage of `recipe`, or only `options.only_stage`, resuming from `run`."""
    if options.only_stage == "refiner" and not recipe.refiner:
        raise UnusableInput(
            "--stage refiner needs a recipe with a refiner table.", code="no_refiner"
        )
    if options.only_stage != "refiner":
        _train_stage(recipe, inventory, run, options, context, listener)
    if options.only_stage != "detector" and (refiner_recipe := recipe.refiner_recipe):
        run.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _train_stage(refiner_recipe, inventory, run.refiner, options, context, listener)
    if recipe.refiner and context.is_main_process and run.is_finished and run.refiner.is_finished:
        scores = _score_both_stages(run, inventory.entries, context.device)
        write_scores(scores, run.path / SCORES_FILE)


def _score_both_stages(
    run: RunDirectory, entries: list[CaseEntry], device: torch.device
) -> list[Score]:
    """Score each fold's detector and refiner together, on the validation cases of either."""
    plan, scores = run.read_plan(), []
    for fold in range(len(plan.validation_patients)):
        stages = [(run, plan.recipe), (run.refiner, plan.recipe.refiner_recipe or plan.recipe)]
        names = {
            score.case
            for stage, _ in stages
            for score in read_scores(stage.get_fold_directory(fold) / SCORES_FILE)
        }
        detector, refiner_runtime = (
            create_torch_runtime(
                load_trained_network(stage, recipe, fold).to(device), device, "f32", 1
            )
            for stage, recipe in stages
        )
        segmenter = Segmenter(
            plan.recipe, detector, refiner=Refiner(stages[1][1].task, refiner_runtime)
        )
        results = (evaluate_case(entry, segmenter) for entry in entries if entry.name in names)
        scores += [result.score.model_copy(update={"fold": fold}) for result in results]
    return scores


def _train_stage(
    recipe: Recipe,
    inventory: CaseInventory,
    run: RunDirectory,
    options: TrainingOptions,
    context: DistributedContext,
    listener: ProgressListener,
) -> None:
    initial_weights = (
        read_start_weights(options.initial_bundle, recipe) if options.initial_bundle else None
    )
    run.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    cache = options.cache_directory or run.path / "cases"
    phantom_count = _PHANTOM_COUNT if recipe.mix.phantom else 0
    for is_active in (
        context.is_main_process,
        not context.is_main_process,
    ):  # the others find them cached
        if is_active:
            cases = preprocess_cases(
                inventory,
                recipe.task,
                cache,
                phantom_count=phantom_count,
                on_case=listener.on_case_preprocessed,
            )
        context.all_gather(None)
    plan = _make_plan(recipe, cases, options)
    if context.is_main_process:
        run.write_plan(plan)
    folds = range(len(plan.validation_patients))
    pending_folds = [
        fold
        for fold in folds
        if options.only_fold in (None, fold) and not run.read_fold_result(fold)
    ]
    for fold in filter(run.read_fold_result, folds):
        listener.on_fold_skipped(fold)
    for fold in context.all_gather(pending_folds)[0]:
        _train_fold(
            plan, fold, cases, inventory.entries, run, options, initial_weights, context, listener
        )
    if context.is_main_process and run.is_finished:
        scores = [
            score
            for fold in folds
            for score in read_scores(run.get_fold_directory(fold) / SCORES_FILE)
        ]
        write_scores(scores, run.path / SCORES_FILE)
        shutil.rmtree(run.path / "cases", ignore_errors=True)


def _make_plan(recipe: Recipe, cases: list[TrainingCase], options: TrainingOptions) -> TrainingPlan:
    scans = [case for case in cases if case.supports_random_crops]
    if not any(case.tumour_cc for case in scans):
        raise UnusableInput("No scan has a tumour in its label.", code="no_foreground")
    for index, structure in enumerate(recipe.task.structures):
        if not any(case.is_annotated[index] for case in scans):
            raise UnusableInput(
                f"No case annotates {structure}. Name its ROI with --roi {structure}=NAME.",
                code="structure_not_annotated",
            )
    cubes = [case for case in cases if case.kind == CaseKind.CUBE]
    patients = {case.patient: (case.kind.value, case.tumour_cc) for case in cubes + scans}
    if unknown := set(recipe.data.validation_patients) - set(patients):
        raise UnusableInput(
            f"data.left_out names no patient of the data: {', '.join(unknown)}.",
            code="unknown_patient",
        )
    if options.fold_count:
        if options.fold_count > len(patients):
            raise UnusableInput(
                f"{len(patients)} patients are too few for {options.fold_count} folds.",
                code="too_few_patients",
            )
        folds = make_stratified_folds(patients, options.fold_count, recipe.seed)
    else:
        sampled = select_validation_patients(patients, recipe.data.validation_fraction, recipe.seed)
        folds = [sorted({*sampled, *recipe.data.validation_patients})]
    if (options.only_fold or 0) >= len(folds):
        raise UnusableInput(f"--fold counts from 0 to {len(folds) - 1}.", code="invalid_fold")
    return TrainingPlan(
        recipe=recipe,
        started_from=options.initial_bundle and options.initial_bundle.sha256,
        data=DataSummary.from_cases(cases),
        cases=[f"{case.name}: {case.tumour_cc:.1f} cc" for case in cases],
        left_out=folds,
    )


def _train_fold(
    plan: TrainingPlan,
    fold: int,
    cases: list[TrainingCase],
    entries: list[CaseEntry],
    run: RunDirectory,
    options: TrainingOptions,
    initial_weights: dict[str, Tensor] | None,
    context: DistributedContext,
    listener: ProgressListener,
) -> None:
    recipe, directory, device = plan.recipe, run.get_fold_directory(fold), context.device
    directory.mkdir(exist_ok=True)
    validation_cases = [case for case in cases if case.patient in plan.validation_patients[fold]]
    is_refiner = bool(recipe.task.prompt_channel_count)
    scored_names = {
        case.name
        for case in validation_cases
        if (
            case.tumour_cc and case.kind != CaseKind.LESION_CROP
            if is_refiner
            else case.supports_random_crops
        )
    }
    sampler = CropSampler([case for case in cases if case not in validation_cases], recipe, device)
    compiled = should_compile(
        compute_step_count(recipe, sampler.cases, context.world_size),
        options.time_budget_minutes,
        device,
    )
    trainer = Trainer(recipe, sampler, context, initial_weights=initial_weights, compiled=compiled)
    if context.is_main_process and not run.example_path.exists():
        _save_example(sampler, recipe, run.example_path)

    def validate() -> list[Score]:
        runtime, scored_entries = (
            trainer.create_runtime(),
            [entry for entry in entries if entry.name in scored_names],
        )
        if is_refiner:
            # Uncalibrated, so that each confidence is the certainty that calibration starts from.
            postprocessing = recipe.task.clean_up.model_copy(update={"calibration": Calibration()})
            refiner = Refiner(recipe.task.model_copy(update={"clean_up": postprocessing}), runtime)
            scores = [
                score_refiner(entry, Segmenter(recipe, runtime, refiner=refiner))
                for entry in scored_entries
            ]
        else:
            segmenter = Segmenter(recipe, runtime, RuntimeSettings(mirrors="none"))
            scores = [
                score
                for entry in scored_entries
                for score in evaluate_case(entry, segmenter).scores
            ]
        return [score.model_copy(update={"fold": fold}) for score in scores]

    checkpoint, on_progress = directory / "checkpoint.pt", partial(listener.on_step, fold)
    history, scores = run_training_loop(
        trainer,
        checkpoint,
        time_budget_minutes=options.time_budget_minutes,
        validate=validate,
        on_progress=on_progress,
    )
    if not context.is_main_process:
        return
    with replace_atomically(directory / "weights.pt") as file:
        torch.save(trainer.ema_network.state_dict(), file)
    write_scores(scores, directory / SCORES_FILE)
    write_atomically(directory / "curves.png", encode_curves(trainer.losses, history.validations))
    points = []
    if is_refiner:
        points = [
            (score.confidence, score.dice)
            for score in scores
            if score.confidence and score.dice is not None
        ]
    elif any(case.tumour_cc and case.supports_random_crops for case in validation_cases):
        points = collect_calibration_points(trainer, CropSampler(validation_cases, recipe, device))
    result = FoldResult(
        steps=trainer.step_count,
        minutes=history.seconds / 60,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU",
        calibration_points=points,
    )
    write_atomically(directory / "result.json", result.model_dump_json().encode())
    checkpoint.unlink()


def _save_example(sampler: CropSampler, recipe: Recipe, path: Path) -> None:
    """Save a window that contains a lesion, since any two networks agree on air."""
    crops = (
        sampler.draw_crop(recipe.task.window_zyx, RandomSource([seed], sampler.device))
        for seed in range(100)
    )
    crop = next(crop for crop in crops if crop.labels.any())
    with replace_atomically(path) as file:
        np.savez(file, window=sampler.build_input_batch([crop]).contiguous().half().cpu().numpy())
