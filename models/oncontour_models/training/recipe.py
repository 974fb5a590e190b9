"""A recipe: everything that a training run needs besides its data."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from torch import nn

from oncontour_core.config_files import read_toml
from oncontour_core.errors import UnusableInput
from oncontour_core.validation import StrictModel, format_validation_error
from oncontour_models.bundles.manifest import Extent, ModelMetadata, Range, Task
from oncontour_models.datasets.selection import CaseSelection
from oncontour_models.inference.sites import get_site
from oncontour_models.inference.sites.lung import LungSite
from oncontour_models.networks.registry import get_network_spec

BUILT_IN_RECIPES_DIRECTORY = Path(__file__).parent / "recipes"

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class _RecipeTable(StrictModel):
    """Its keys in TOML and in `plan.json` are the aliases."""

    model_config = ConfigDict(serialize_by_alias=True)


class Mix(_RecipeTable):
    """How often each kind of crop is drawn, relative to the others."""

    foreground: NonNegativeFloat = Field(alias="real")
    cube: NonNegativeFloat = 0
    """Real tumours in cubes, which are padded by reflection."""
    synthetic: NonNegativeFloat = 0
    pasted: NonNegativeFloat = Field(default=0, alias="transplanted")
    hard_negative: NonNegativeFloat = Field(default=0, alias="mistaken")
    """Positions where the network has recently predicted a false lesion."""
    phantom: NonNegativeFloat = Field(default=0, alias="plastic")
    """Generated phantoms, half of them with a lesion."""
    lung: NonNegativeFloat = 0
    """Lung or hilum with no lesion added, and often with painted pneumonia."""
    random: PositiveFloat = Field(alias="anywhere")


class Augmentation(_RecipeTable):
    """The random transforms that are applied to each crop."""

    mirror_axes: tuple[Literal[0, 1, 2], ...] = Field(default=(2,), alias="mirrors")
    spatial_probability: UnitInterval = Field(default=0.7, alias="warped")
    """Of rotation, scaling and elastic deformation. Other crops are not interpolated."""
    rotation_std_degrees: NonNegativeFloat = Field(default=9, alias="turn_degrees")
    """A standard deviation, in plane. A third of it tilts a 3D crop."""
    zoom: Range = Range(low=0.85, high=1.25)
    elastic_mm: NonNegativeFloat = Field(default=5, alias="bend_mm")
    max_lesion_zoom: Annotated[float, Field(ge=1, le=2)] = Field(default=1.6, alias="swell")
    """A real tumour is enlarged by up to this much, pushing its surroundings aside."""
    noise: UnitInterval = 0.03
    """The largest standard deviation, as a fraction of the narrowest channel."""
    intensity: bool = Field(default=True, alias="appearance")
    """Vary sharpness and contrast, and on lung CT add benign findings."""


class Schedule(_RecipeTable):
    """The length of a run, its batches and its optimiser."""

    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    """Of one crop a case, or for a 2D network one a slice."""
    batch_size: PositiveInt = Field(alias="batch")
    """On each process."""
    carried_count: NonNegativeInt = Field(default=0, alias="carried")
    """For a refiner: how many crops of each step return in the next, with a correction added."""
    patch_size_zyx: Extent = Field(alias="crop_zyx")
    optimiser: Literal["muon", "adam"] = "muon"
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat
    lr_drop_fraction: UnitInterval | None = Field(default=None, alias="drop_at")
    """The fraction of the run at which the rate falls to a tenth. Else it decays with power 0.9."""
    loss: Literal["balanced", "plain"] = "balanced"
    deep_supervision: bool = False
    """For the networks of the lung paper. Others have no such stages to supervise."""
    weight_selection: Literal["average", "best"] = Field(default="average", alias="keep")
    """The running average of the weights, or those with the best validation."""
    validation_count: PositiveInt = Field(default=4, alias="validations")
    freeze_batch_norm_from: UnitInterval = Field(default=1, alias="settle_from")
    """From this fraction of the run on, batch norm is frozen and some steps see a whole window."""
    full_window_interval: PositiveInt = Field(default=10, alias="window_every")
    calibration_crop_count: NonNegativeInt = Field(default=0, alias="calibration_crops")

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        if self.carried_count > self.batch_size:
            raise ValueError("carried must not exceed batch")
        return self


class Data(_RecipeTable):
    """How cases are grouped by patient, and split into training and validation sets."""

    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = Field(alias="validation_share")
    validation_patients: tuple[str, ...] = Field(default=(), alias="left_out")
    """Added to those that `validation_fraction` selects."""
    patient_aliases: dict[str, str] = Field(default={}, alias="same_patient")
    """Cases of one patient whose names do not show it."""
    patient_pattern: re.Pattern[str] | None = None
    """Finds the patient in a case's name."""
    attribution: str = Field(default="", alias="credit")
    """For the card: whose data and labels these are."""


class Stage(StrictModel):
    """How one network is trained."""

    network: str
    network_options: dict[str, Any] = {}
    mix: Mix
    augmentation: Augmentation = Augmentation()
    schedule: Schedule


class Recipe(Stage, ModelMetadata):
    """A model's metadata and task, with the training of each of its stages."""

    seed: NonNegativeInt = 0
    data: Data
    refiner: Stage | None = None
    half_precision_files: bool = False
    """Store the bundle's large tensors as float16."""

    @property
    def refiner_recipe(self) -> "Recipe | None":
        """The second stage as a recipe of its own."""
        if self.refiner is None:
            return None
        overrides = {"task": self.task.refiner_task, "refiner": None}
        return Recipe(**dict(self) | dict(self.refiner) | overrides)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        spec, task, crop = get_network_spec(self.network), self.task, self.schedule.patch_size_zyx
        for shape in (crop, *task.window_shapes):
            sizes = zip(shape, task.window_zyx, spec.stride_zyx, strict=True)
            if any(size % step or size > window_size for size, window_size, step in sizes):
                raise ValueError(
                    "crop_zyx and scout_zyx must fit in window_zyx, and all must be multiples of "
                    f"{spec.stride_zyx}"
                )
        if spec.is_planar and not task.is_planar:
            raise ValueError(f"{self.network} is 2D, so window_zyx must be 1 slice deep")
        if spec.requires_full_windows and crop != task.window_zyx:
            raise ValueError(f"{self.network} needs crop_zyx to equal window_zyx")
        if task.nnunet:
            raise ValueError("task must have no nnunet table")
        mix = self.mix
        if not supports_lung_synthesis(task) and any(
            (mix.synthetic, mix.pasted, mix.phantom, mix.lung)
        ):
            raise ValueError(
                "synthetic, transplanted, plastic and lung crops are only for lung CT "
                "with one input and one structure"
            )
        if (self.refiner is None) != (task.refiner is None):
            raise ValueError("give both the tables refiner and task.refiner, or neither")
        if (
            stage := self.refiner_recipe
        ) and stage.schedule.patch_size_zyx != stage.task.window_zyx:
            raise ValueError("refiner.schedule.crop_zyx must equal task.refiner.window_zyx")
        return self

    def make_case_selection(
        self, directory: Path, *, rois: tuple[str, ...] = (), series: str | None = None
    ) -> CaseSelection:
        """Select the cases in `directory`. `CaseSelection.from_task` explains the options."""
        return replace(
            CaseSelection.from_task(directory, self.task, rois=rois, series=series),
            patient_aliases=self.data.patient_aliases,
            patient_pattern=self.data.patient_pattern,
        )

    def build_network(self) -> nn.Module:
        """Return a new network. Raises `UnusableInput` if it rejects `network_options`."""
        try:
            return get_network_spec(self.network).build(
                channels=self.task.input_channel_count,
                classes=self.task.class_count,
                window_zyx=self.task.window_zyx,
                **self.network_options,
            )
        except (TypeError, ValueError) as error:
            raise UnusableInput(
                f"{self.network} does not take these options: {error}",
                code="invalid_network_options",
            ) from error


def supports_lung_synthesis(task: Task) -> bool:
    """Return whether lesions and benign findings can be painted into the crops of `task`.

    They would be absent from a further input, and unlabelled in a further structure.
    """
    return isinstance(get_site(task), LungSite) and len(task.inputs) == len(task.structures) == 1


def load_recipe(name_or_path: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a built-in recipe or a TOML file. Raises `UnusableInput` if it is invalid.

    Each of `overrides` is written `schedule.steps=2000`. Its value is TOML or plain text, and an
    empty one deletes the key.
    """
    built_in = {path.stem: path for path in sorted(BUILT_IN_RECIPES_DIRECTORY.glob("*.toml"))}
    path = built_in.get(name_or_path, Path(name_or_path))
    if not path.is_file():
        raise UnusableInput(
            f"There is no recipe {name_or_path!r}. Give a file or one of {', '.join(built_in)}.",
            code="recipe_not_found",
        )
    values = read_toml(path)
    for override in overrides:
        _apply_override(override, values)
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise UnusableInput(
            f"{path}: {format_validation_error(error)}", code="invalid_recipe"
        ) from error


def _apply_override(override: str, values: dict[str, Any]) -> None:
    name, equals, text = override.partition("=")
    *tables, key = name.strip().split(".")
    for table in tables:
        values = values.setdefault(table, {}) if isinstance(values, dict) else values
    if not equals or not isinstance(values, dict):
        raise UnusableInput(
            f"--set takes a key and its value, such as schedule.steps=2000: {override}",
            code="invalid_override",
        )
    if not text:
        values.pop(key, None)
        return
    try:
        values[key] = text if isinstance(values.get(key), str) else tomllib.loads(f"v={text}")["v"]
    except tomllib.TOMLDecodeError:
        values[key] = text
    if tables[-1:] == ["schedule"] and key in ("steps", "epochs"):
        values.pop({"steps": "epochs", "epochs": "steps"}[key], None)
