"""A loaded model, and the steps from a scan to its lesions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.prompts import LocationPrompt, Prompt, find_location
from oncontour_core.report import ModelIdentity, Reason
from oncontour_core.timing import StageTimer
from oncontour_models.bundles.bundle import Bundle
from oncontour_models.bundles.manifest import ModelMetadata, Task
from oncontour_models.inference.anatomy import Anatomy
from oncontour_models.inference.engines import load_runtime
from oncontour_models.inference.hinted_findings import check_box_truncation, restrict_findings
from oncontour_models.inference.input_validation import check_content, check_input_coverage
from oncontour_models.inference.postprocessing import ConnectedComponent, Finding, find_lesions
from oncontour_models.inference.preprocessing import (
    NormalisedScan,
    get_preprocessor,
    preprocess_scan,
)
from oncontour_models.inference.refinement import refine_at_location, refine_candidates
from oncontour_models.inference.refiner import Refiner
from oncontour_models.inference.runtime import Runtime, RuntimeSettings
from oncontour_models.inference.scan_statistics import check_statistics
from oncontour_models.inference.sliding_window import SlidingWindowAccumulator
from oncontour_models.inference.window_planner import search_for_lesions


@dataclass(frozen=True, eq=False)
class SegmentationResult:
    """The lesions in one scan, and the candidates that were dropped."""

    lesions: list[Finding]
    """Largest first."""
    dropped: list[Finding]
    anatomy: Anatomy
    qa_reasons: list[Reason]
    """About the result as a whole."""

    @classmethod
    def from_findings(
        cls, findings: list[Finding], anatomy: Anatomy, qa_reasons: list[Reason]
    ) -> Self:
        """Split `findings` into lesions and dropped candidates, each largest first."""
        ordered = sorted(findings, key=lambda finding: -finding.mask.volume_cc)
        lesions = [finding for finding in ordered if not finding.drop_reason]
        dropped = [finding for finding in ordered if finding.drop_reason]
        return cls(lesions, dropped, anatomy, qa_reasons)


@dataclass(frozen=True)
class Segmenter:
    """A model with its loaded runtimes. It is not thread-safe."""

    model: ModelMetadata
    runtime: Runtime
    settings: RuntimeSettings = RuntimeSettings()  # noqa: RUF009
    sha256: str = ""
    """Empty for a network that is still in training."""
    refiner: Refiner | None = None

    @classmethod
    def load(cls, bundle: Bundle, settings: RuntimeSettings) -> Self:
        """Load each stage of `bundle`. Raises `UnusableModel` if one cannot run with `settings`."""
        runtime, refiner = load_runtime(bundle, settings), None
        if stage := bundle.refiner:
            task = stage.manifest.task
            if settings.mirrors != "model":
                task = task.model_copy(
                    update={"mirrors": (0, 1, 2) if settings.mirrors == "all" else ()}
                )
            refiner = Refiner(task, load_runtime(stage, settings))
        return cls(bundle.manifest, runtime, settings, bundle.sha256, refiner)

    @property
    def task(self) -> Task:
        """The first stage's task."""
        return self.model.task

    @property
    def identity(self) -> ModelIdentity:
        """The model and runtime, as a report names them."""
        return ModelIdentity(
            name=self.model.name,
            version=self.model.version,
            sha256=self.sha256,
            runtime=self.settings.engine,
            device=self.settings.device,
            precision=self.runtime.precision,
        )

    def warm_up(self) -> None:
        """Predict blank windows, which allocates memory and selects a GPU's kernels."""
        grid = Grid.axial((8, 64, 64), (0, 0, 0), np.multiply(self.task.spacing_zyx_mm, 0.9))
        blank = Image(np.ones(grid.shape_zyx, np.int16), grid)
        images = get_preprocessor(self.task).resample_inputs(
            [blank] * len(self.task.inputs), self.runtime.backend
        )
        accumulator = SlidingWindowAccumulator(images, self.runtime, self.task)
        for coarse_pass in {False, bool(self.task.scout_zyx)}:
            accumulator.predict_region(np.s_[:1, :1, :1], [(2,)], coarse_pass=coarse_pass)
        accumulator.compute_log_odds()
        if refiner := self.refiner:
            scan = NormalisedScan.from_scan(blank, self.task)
            refiner.predict(refiner.extract_window(scan, np.zeros(3)))

    def segment_scan(
        self,
        scan: Image,
        *,
        additional_scans: Sequence[Image] = (),
        prompts: Sequence[Prompt] = (),
        validate_input: bool = True,
        timer: StageTimer | None = None,
    ) -> SegmentationResult:
        """Find the lesions in `scan`, the first input, and return them on its grid.

        `additional_scans` are those of the task's `additional_inputs`. A `LocationPrompt` in
        `prompts` restricts the result to one lesion. Raises `UnusableInput` for any other kind of
        prompt and, if `validate_input`, for a scan outside the model's constraints.
        """
        task, timer, location = self.task, timer or StageTimer(), _get_location(prompts)
        with timer.measure_stage("prepare"):
            preprocessed = preprocess_scan(
                scan, task, self.runtime.backend, additional_scans=additional_scans
            )
            anatomy = preprocessed.anatomy
            if validate_input:
                check_content(scan.grid, anatomy, self.model)
            normalised = NormalisedScan.from_scan(scan, task) if self.refiner else None
        qa_reasons = list(check_statistics(preprocessed.statistics, task))
        for spec, additional_scan in zip(task.additional_inputs, additional_scans, strict=True):
            qa_reasons += check_input_coverage(spec, additional_scan.grid, anatomy)
        with timer.measure_stage("windows"):
            accumulator = SlidingWindowAccumulator(
                preprocessed.images, self.runtime, task, partial(timer.report_progress, "windows")
            )
            # The automatic pass also runs with a location, which must not hide its QA reasons.
            components = search_for_lesions(accumulator, anatomy, self.settings, None)
            unrefined: list[Finding] = []
            located: list[ConnectedComponent] = []
            if self.refiner and normalised:
                components, unrefined = refine_candidates(
                    self.refiner, normalised, components, anatomy, task
                )
                if location:
                    located = refine_at_location(self.refiner, normalised, location, components)
            elif location:
                located = search_for_lesions(accumulator, anatomy, self.settings, location)
        with timer.measure_stage("clean_up"):
            task = self.refiner.task if self.refiner else task
            findings = find_lesions(components, scan.grid, anatomy, task) + unrefined
            if location:
                selected = find_lesions(located, scan.grid, anatomy, task, is_prompted=True)
                qa_reasons += check_box_truncation(location, selected, findings)
                findings = restrict_findings(selected, findings)
        return SegmentationResult.from_findings(findings, anatomy, qa_reasons)

    def segment_lesion_crop(
        self,
        scan: Image,
        *,
        additional_scans: Sequence[Image] = (),
        prompts: Sequence[Prompt] = (),
    ) -> SegmentationResult:
        """Outline the prompted lesion, or the central one, of a crop too small to show anatomy.

        No anatomical rule applies, and a model with a refiner runs only that.
        """
        centre_mm = scan.grid.compute_corners_mm().mean(axis=0, keepdims=True)
        location = _get_location(prompts) or LocationPrompt.from_points(centre_mm)
        anatomy, task = Anatomy(Mask(np.ones(scan.grid.shape_zyx, bool), scan.grid)), self.task
        if self.refiner:
            task = self.refiner.task
            components = refine_at_location(
                self.refiner, NormalisedScan.from_scan(scan, task), location
            )
        else:
            preprocessed = preprocess_scan(
                scan, task, self.runtime.backend, additional_scans=additional_scans
            )
            accumulator = SlidingWindowAccumulator(preprocessed.images, self.runtime, task)
            components = search_for_lesions(accumulator, anatomy, self.settings, location)
        findings = find_lesions(components, scan.grid, anatomy, task, is_prompted=True)
        return SegmentationResult.from_findings(findings, anatomy, [])


def _get_location(prompts: Sequence[Prompt]) -> LocationPrompt | None:
    """Return the location in `prompts`, and refuse any prompt that would be ignored."""
    for prompt in prompts:
        if not isinstance(prompt, LocationPrompt):
            raise UnusableInput(
                f"A search takes no {prompt.kind} prompt. Give the location of one lesion.",
                code="unsupported_prompt",
            )
    return find_location(prompts)
