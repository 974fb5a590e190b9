"""The manifest schema: a model's inputs, outputs and thresholds, for training and inference."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from oncontour_core.imaging.geometry import AIR_HU, Plane
from oncontour_core.validation import StrictModel, require_pattern

NAME_PATTERN = r"^[a-z0-9][a-z0-9._-]{0,31}$"

Name = Annotated[
    str, require_pattern(NAME_PATTERN, "up to 32 small letters and digits, with . _ - inside")
]
Sha256 = Annotated[str, require_pattern("[0-9a-f]{64}", "all 64 digits of the hash, in lower case")]
StructureName = Annotated[
    str,
    require_pattern("[A-Za-z][A-Za-z0-9_]{0,4}", "a letter and up to 4 more letters, digits or _"),
]
Extent = tuple[PositiveInt, PositiveInt, PositiveInt]
Spacing = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
WeightsFile = Annotated[
    str,
    require_pattern(
        r"(model|refiner)\.(onnx|ts|safetensors)",
        "model or refiner, with the suffix .onnx, .ts or .safetensors",
    ),
]
Statistic = Literal[
    "field_of_view_x_mm",
    "field_of_view_y_mm",
    "field_of_view_z_mm",
    "body_width_mm",
    "body_depth_mm",
    "intensity_p10",
    "intensity_p50",
    "intensity_p90",
]
Probability = Annotated[float, Field(ge=0, lt=1)]
Threshold = Annotated[float, Field(gt=0, lt=1)]
Volume = Annotated[float, Field(ge=0)]
Modality = Literal["CT", "MR"]
ZScoreRegion = Literal["none", "body", "volume", "non-zero"]
SeriesSelector = Annotated[str, Field(pattern=r"\S")]
RoiType = Literal["GTV", "CTV", "PTV", "ORGAN"]


class _AliasedModel(StrictModel):
    """Reads and writes each field under its alias, which is its key in stored files."""

    model_config = ConfigDict(serialize_by_alias=True)


class Range(StrictModel):
    """A closed interval."""

    low: float
    high: float

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high")
        return self

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high


IntensityRanges = Annotated[tuple[Range, ...], Field(min_length=1)]


class InputSpec(StrictModel):
    """One series that the network reads, and how its intensities become channels."""

    name: Name
    modality: Modality
    series: SeriesSelector | None = None
    """A pattern for the series description or number. None selects the only series."""
    z_score: ZScoreRegion = "none"
    """Over which voxels the intensities are brought to a mean of 0 and a deviation of 1."""
    channels: IntensityRanges
    """Each channel maps one range of intensities to 0…1."""

    @property
    def padding_value(self) -> float:
        """The normalised intensity outside the series."""
        return AIR_HU if self.z_score == "none" else min(channel.low for channel in self.channels)


class Validity(StrictModel):
    """A scan whose first input is outside these ranges is refused."""

    pixel_spacing_mm: Range
    slice_step_mm: Range
    planes: Annotated[tuple[Plane, ...], Field(min_length=1)] = ("axial", "coronal", "sagittal")
    training_ranges: dict[Statistic, Range] = {}
    """A scan far outside these is flagged, and not refused."""


class Calibration(StrictModel):
    """From the log-odds of a lesion's mean probability to those of its expected Dice."""

    slope: PositiveFloat = 1
    intercept: float = 0


class CleanUp(_AliasedModel):
    """The thresholds that turn probabilities into lesions."""

    threshold: Threshold
    """The probability at which a lesion's edge is drawn."""
    min_volume_cc: Volume
    min_confidence: Probability
    min_secondary_confidence: Probability = Field(default=0, alias="min_further_confidence")
    """For every lesion but the structure's highest-ranked."""
    review_threshold: Probability = Field(default=0.9, alias="doubt_below")
    """QA flags a lesion of less confidence."""
    calibration: Calibration = Calibration()


class StructureSettings(_AliasedModel):
    """One structure's ROI type, and its overrides of the task's `clean_up`."""

    roi_type: RoiType = "GTV"
    threshold: Threshold | None = None
    min_volume_cc: Volume | None = None
    min_confidence: Probability | None = None
    min_secondary_confidence: Probability | None = Field(
        default=None, alias="min_further_confidence"
    )
    review_threshold: Probability | None = Field(default=None, alias="doubt_below")
    calibration: Calibration | None = None


class RefinerSpec(StrictModel):
    """The second stage: a promptable network that outlines one candidate in a centred window."""

    spacing_zyx_mm: Spacing
    window_zyx: Extent
    threshold: Threshold = 0.5
    """The probability at which a lesion's edge is drawn when no prompt is given."""
    mirrors: tuple[Literal[0, 1, 2], ...] = ()
    """A second pass is mirrored along all these axes at once, and averaged with the first."""
    max_candidates: Annotated[int, Field(ge=1, le=99)] = 5
    """How many of the detector's highest-ranked regions are refined."""
    calibration: Calibration = Calibration()
    licence: str | None = None
    """Of the refiner's weights, where it differs from the bundle's."""


class NnUnet(StrictModel):
    """Marks an imported model, whose scans are prepared and covered as nnU-Net does it."""

    axes: Annotated[str, Field(pattern=r"^[LRAPSI]{3}$")]
    """Towards which side of the patient each of the network's indices rises."""
    padding: float
    """The intensity that its normalisation turns into 0."""
    unnamed_classes: Annotated[int, Field(ge=0, le=255)] = 0
    """They follow the structures, and compete with them, but are not drawn."""

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        if len({"LRAPSI".index(letter) // 2 for letter in self.axes}) < 3:
            raise ValueError("axes must name three different axes")
        return self


class Task(_AliasedModel):
    """The part of a manifest that a recipe fixes before training.

    `input_name`, `modality`, `series`, `z_score` and `channels` are the first `InputSpec`. The
    structure set is written on that input's series.
    """

    input_name: Name = "planning"
    modality: Modality
    series: SeriesSelector | None = None
    site: Name
    """`lung` brings the rules that need lungs. Any other site is searched over the whole body."""
    spacing_zyx_mm: Spacing
    window_zyx: Extent
    """A depth of 1 means a 2D network, which sees the scan's own slices whatever their step."""
    z_score: ZScoreRegion = "none"
    channels: IntensityRanges
    additional_inputs: tuple[InputSpec, ...] = ()
    """Series of the same study and frame of reference, whose channels follow in this order."""
    structures: Annotated[tuple[StructureName, ...], Field(min_length=1)]
    """TG-263 names of the classes after the background, short enough for `GTVp12^AI_CHECK`."""
    structure_settings: dict[StructureName, StructureSettings] = {}
    mirrors: tuple[Literal[0, 1, 2], ...] = ()
    """Every window is averaged over all mirrorings along these axes."""
    scout_zyx: Extent | None = None
    """Smaller windows for the first pass, which leave out the air around the patient."""
    centred_window_count: int = Field(default=0, ge=0, le=9, alias="second_looks")
    """How many of the highest-ranked lesions get another, full window centred on them."""
    nnunet: NnUnet | None = None
    refiner: RefinerSpec | None = None
    clean_up: CleanUp
    validity: Validity

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        inputs = self.inputs
        if len({spec.name for spec in inputs}) < len(inputs):
            raise ValueError("inputs must have different names")
        for spec in inputs:
            if spec.modality == "MR" and spec.z_score == "none":
                raise ValueError("MR intensities have no unit, so z_score must be set")
            selectors = [other.series for other in inputs if other.modality == spec.modality]
            if len(selectors) > 1 and (spec.series is None or selectors.count(spec.series) > 1):
                raise ValueError(f"each {spec.modality} input needs its own series selector")
        if self.additional_inputs and (self.refiner or self.nnunet):
            raise ValueError("additional_inputs cannot be combined with a refiner or nnunet")
        return self

    @model_validator(mode="after")
    def _check_structures(self) -> Self:
        stems = [name.rstrip("0123456789").casefold() for name in self.structures]
        if len(set(stems)) < len(stems):
            raise ValueError("structures must differ in more than a number: lesions get those")
        if unknown := sorted(self.structure_settings.keys() - self.structures):
            raise ValueError(f"structure_settings names {unknown[0]}, which is not in structures")
        return self

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        has_second_pass = self.centred_window_count or self.refiner
        if self.scout_zyx and (self.scout_zyx[0] != self.window_zyx[0] or not has_second_pass):
            raise ValueError(
                "scout_zyx must be as deep as window_zyx, and needs second_looks or a refiner"
            )
        if self.refiner and (
            self.nnunet or len(self.structures) > 1 or 1 in self.refiner.window_zyx
        ):
            raise ValueError("a refiner needs a 3D window_zyx, one structure, and no nnunet")
        return self

    @property
    def inputs(self) -> tuple[InputSpec, ...]:
        """All inputs, in the order of the network's channels."""
        first = InputSpec(
            name=self.input_name,
            modality=self.modality,
            series=self.series,
            z_score=self.z_score,
            channels=self.channels,
        )
        return (first, *self.additional_inputs)

    def get_clean_up(self, structure: str) -> CleanUp:
        """Return `clean_up` with the overrides that `structure_settings` has for `structure`."""
        overrides = {
            field: value
            for field, value in self.structure_settings.get(structure, StructureSettings())
            if value is not None and field in CleanUp.model_fields
        }
        return self.clean_up.model_copy(update=overrides)

    def get_roi_type(self, structure: str) -> RoiType:
        """Return the RT ROI Interpreted Type of `structure`."""
        return self.structure_settings.get(structure, StructureSettings()).roi_type

    @property
    def prompt_channel_count(self) -> int:
        """How many input channels follow those of `inputs`."""
        return 0

    @property
    def input_channel_count(self) -> int:
        """The network's input channels: those of all inputs, then the prompts'."""
        return sum(len(spec.channels) for spec in self.inputs) + self.prompt_channel_count

    @property
    def refiner_task(self) -> "RefinerTask | None":
        """This task at the refiner's spacing and window."""
        if self.refiner is None:
            return None
        (structure,) = self.structures
        geometry = self.refiner.model_dump(include={"spacing_zyx_mm", "window_zyx", "mirrors"})
        edge = {"threshold": self.refiner.threshold, "calibration": self.refiner.calibration}
        overrides: dict[str, object] = {
            "scout_zyx": None,
            "second_looks": 0,
            "refiner": None,
            "clean_up": self.get_clean_up(structure).model_copy(update=edge),
            "structure_settings": {},  # merged into clean_up
        }
        return RefinerTask.model_validate(self.model_dump() | geometry | overrides)

    @property
    def class_count(self) -> int:
        """The network's output channels, the background included."""
        return 1 + len(self.structures) + (self.nnunet.unnamed_classes if self.nnunet else 0)

    @property
    def window_shapes(self) -> tuple[Extent, ...]:
        """Each window shape that the network is given, the full one first."""
        return (self.window_zyx, self.scout_zyx) if self.scout_zyx else (self.window_zyx,)

    @property
    def is_planar(self) -> bool:
        """Whether the network is 2D."""
        return self.window_zyx[0] == 1

    @property
    def padding_value(self) -> float:
        """The normalised intensity outside the first input's series."""
        return self.nnunet.padding if self.nnunet else self.inputs[0].padding_value

    @property
    def padding_values(self) -> tuple[float, ...]:
        """The same for each of `inputs`."""
        return (self.padding_value, *(spec.padding_value for spec in self.additional_inputs))


class RefinerTask(Task):
    """Its last two input channels mark the voxels known to be inside and outside the lesion."""

    @property
    def prompt_channel_count(self) -> int:
        return 2


class ModelMetadata(StrictModel):
    """What a recipe and a manifest have in common."""

    name: Name
    version: Name
    licence: str
    task: Task


class Manifest(ModelMetadata):
    """The content of `manifest.json`."""

    format: Literal[1, 2]
    """Format 2 added the refiner and the safetensors files."""
    files: dict[WeightsFile, Sha256]

    @model_validator(mode="after")
    def _check_onnx_files(self) -> Self:
        for name in ("model.onnx", "refiner.onnx") if self.task.refiner else ("model.onnx",):
            if name not in self.files:
                raise ValueError(f"files must list {name}")
        return self
