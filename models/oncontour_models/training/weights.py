"""Reading a network's weights, from a training run or from a bundle to fine-tune."""

import safetensors.torch
import torch
from torch import Tensor, nn

from oncontour_core.errors import UnusableInput
from oncontour_models.bundles.bundle import Bundle
from oncontour_models.bundles.manifest import Task
from oncontour_models.inference.engines.torchscript import read_network
from oncontour_models.training.recipe import Recipe
from oncontour_models.training.run_directory import RunDirectory


def load_trained_network(run: RunDirectory, recipe: Recipe, fold: int) -> nn.Module:
    """Return one stage's network with the fold's final weights, or those of its last checkpoint.

    Raises `UnusableInput` if the fold has neither.
    """
    network, directory = recipe.build_network(), run.get_fold_directory(fold)
    if (directory / "weights.pt").exists():
        weights = torch.load(directory / "weights.pt", "cpu", weights_only=True)
    elif (directory / "checkpoint.pt").exists():
        state = torch.load(directory / "checkpoint.pt", "cpu", weights_only=True)
        weights = state["history"]["best"] or state["trainer"]["result"]
    else:
        raise UnusableInput(
            f"Fold {fold} of {run.path} has not been trained.", code="fold_not_trained"
        )
    network.load_state_dict(weights)
    return network.eval()


def read_start_weights(bundle: Bundle, recipe: Recipe) -> dict[str, Tensor] | None:
    """Return the weights in `bundle` for the stage that `recipe` trains.

    None for a refiner if the bundle has none. Raises `UnusableInput` if the task or the network
    is not the recipe's.
    """
    stage = bundle.refiner if recipe.task.prompt_channel_count else bundle
    if stage is None:
        return None
    name, task = stage.manifest.name, stage.manifest.task
    actual, required = _describe_input_format(task), _describe_input_format(recipe.task)
    if different := [key for key in required if actual[key] != required[key]]:
        raise UnusableInput(
            f"The recipe's task differs from {name}'s in {', '.join(different)}.",
            code="task_mismatch",
        )
    if f"{stage.stage}.safetensors" in stage.manifest.files:
        weights = safetensors.torch.load(stage.read_network_file(".safetensors"))
    else:  # format 1
        weights = dict(read_network(stage).state_dict())
    expected = recipe.build_network().state_dict()
    if {k: v.shape for k, v in weights.items()} != {k: v.shape for k, v in expected.items()}:
        raise UnusableInput(
            f"{name} is not one {recipe.network} with this window. Its card names its network. "
            "An ensemble or an imported model cannot be fine-tuned.",
            code="network_mismatch",
        )
    return weights


def _describe_input_format(task: Task) -> dict[str, object]:
    """By the manifest's keys."""
    return {
        "modality": [spec.modality for spec in task.inputs],
        "spacing_zyx_mm": task.spacing_zyx_mm,
        "z_score": [spec.z_score for spec in task.inputs],
        "channels": [spec.channels for spec in task.inputs],
    }
