"""Reading an nnU-Net results directory. Its names resolve through fixed tables, never imports."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from torch import nn

from oncontour_core.errors import UnusableInput

_NETWORKS = {network.__name__: network for network in (PlainConvUNet, ResidualEncoderUNet)}
_LAYERS = {
    name: getattr(nn, name)
    for kind in ("Conv", "InstanceNorm", "BatchNorm", "Dropout")
    for name in (f"{kind}2d", f"{kind}3d", "LeakyReLU", "ReLU")
}
_DEFAULT_RESAMPLING = {
    "preprocessor_name": "DefaultPreprocessor",
    "resampling_fn_data": "resample_data_or_seg_to_shape",
    "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
    "resampling_fn_data_kwargs": {
        "is_seg": False,
        "order": 3,
        "order_z": 0,
        "force_separate_z": None,
    },
    "resampling_fn_probabilities_kwargs": {
        "is_seg": False,
        "order": 1,
        "order_z": 0,
        "force_separate_z": None,
    },
}
_SCALAR = np.float64().__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f2", "f4", "f8", "i4", "i8", "?")),
]


@dataclass(frozen=True)
class TrainedModel:
    """The networks of an nnU-Net model, with the settings of its plans."""

    folds: list[nn.Module]
    labels: dict[str, int]
    channel: str
    spacing: list[float]
    """Of two axes for a 2D model, as is the patch."""
    patch: list[int]
    mirror_axes: list[int]
    transpose: list[int]
    reorients: bool
    """Whether its reader turned every image to RAS."""
    normalisation: str
    masked: bool
    intensities: dict[str, float]
    median_spacing: list[float]
    """Of the training scans, in the order of the network's axes."""
    validation_files: list[Path]
    """The folds' predictions on training scans, which have those scans' headers."""


def read_trained_model(directory: Path, folds: list[str], checkpoint: str) -> TrainedModel:
    """Load the file `checkpoint` of `folds`, or of all folds, from `directory`.

    Raises `UnusableInput` if the model is unreadable or uses an unsupported feature.
    """
    fold_directories = (
        [directory / f"fold_{fold}" for fold in folds]
        or sorted(directory.glob("fold_[0-9]*"))
        or [directory / "fold_all"]
    )
    try:
        plans, dataset = (
            json.loads((directory / name).read_text("utf-8-sig"))
            for name in ("plans.json", "dataset.json")
        )
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            states = [
                torch.load(fold / checkpoint, "cpu", weights_only=True) for fold in fold_directories
            ]
        validation_files = sorted(directory.glob("fold_*/validation/[!.]*.nii*"))
        return _parse_trained_model(plans, dataset, states, validation_files)
    except UnusableInput:
        raise
    except Exception as error:  # from JSON, pickle, torch or a missing key
        cause = " ".join(str(error).split())[:300]
        raise UnusableInput(
            f"{directory} is no nnU-Net v2 model that can be read: {type(error).__name__}: {cause}",
            code="unreadable_nnunet_model",
        ) from error


def _parse_trained_model(
    plans: dict[str, Any],
    dataset: dict[str, Any],
    states: list[dict[str, Any]],
    validation_files: list[Path],
) -> TrainedModel:
    configuration = _resolve_configuration(
        plans["configurations"], states[0]["init_args"]["configuration"]
    )
    channels = list(dataset["channel_names"].values())
    if len(channels) > 1 or configuration.get("previous_stage"):
        raise UnusableInput(
            "The model takes several channels or is a cascade, which cannot be imported.",
            code="unsupported_nnunet_inputs",
        )
    if not all(isinstance(value, int) for value in dataset["labels"].values()):
        raise UnusableInput(
            "The model predicts overlapping regions, which cannot be imported.",
            code="unsupported_nnunet_model",
        )
    if changed := [
        key for key, default in _DEFAULT_RESAMPLING.items() if configuration[key] != default
    ]:
        raise UnusableInput(
            f"The plans change {', '.join(changed)}. Only nnU-Net's own can be imported.",
            code="unsupported_nnunet_model",
        )
    labels = {name: value for name, value in dataset["labels"].items() if name != "ignore"}
    return TrainedModel(
        folds=[
            _build_network(configuration["architecture"], len(labels), state) for state in states
        ],
        labels=labels,
        channel=channels[0],
        spacing=configuration["spacing"],
        patch=configuration["patch_size"],
        mirror_axes=list(states[0].get("inference_allowed_mirroring_axes") or ()),
        transpose=plans["transpose_forward"],
        reorients="Reorient" in plans["image_reader_writer"],
        normalisation=configuration["normalization_schemes"][0],
        masked=configuration["use_mask_for_norm"][0],
        intensities=plans["foreground_intensity_properties_per_channel"]["0"],
        median_spacing=plans["original_median_spacing_after_transp"],
        validation_files=validation_files,
    )


def _resolve_configuration(configurations: dict[str, dict[str, Any]], name: str) -> dict[str, Any]:
    configuration = configurations[name]
    return (
        _resolve_configuration(configurations, configuration["inherits_from"])
        if "inherits_from" in configuration
        else {}
    ) | configuration


def _build_network(architecture: dict[str, Any], classes: int, state: dict[str, Any]) -> nn.Module:
    def look_up(name: str, table: dict[str, Any]) -> Any:
        if (short := name.rpartition(".")[2]) not in table:
            raise UnusableInput(
                f"The network uses {name}. Only {', '.join(table)} can be imported.",
                code="unsupported_nnunet_layer",
            )
        return table[short]

    options = architecture["arch_kwargs"]
    layers = {
        key: look_up(options[key], _LAYERS)
        for key in architecture["_kw_requires_import"]
        if options[key]
    }
    build = look_up(architecture["network_class_name"], _NETWORKS)
    network: nn.Module = build(
        input_channels=1, num_classes=classes, deep_supervision=False, **options | layers
    )
    network.load_state_dict(state["network_weights"])
    return network
