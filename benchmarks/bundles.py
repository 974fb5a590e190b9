"""Bundles of the papers' sizes to time. Their weights are untrained, and draw nothing."""

import math
from pathlib import Path

import numpy as np
import torch

from oncontour_models.training.export import export_bundle
from oncontour_models.training.recipe import Recipe


def write_untrained_bundle(recipe: Recipe, directory: Path) -> Path:
    torch.manual_seed(0)
    shape = (1, len(recipe.task.channels), *recipe.task.window_zyx)
    example = np.linspace(0, 1, math.prod(shape), dtype=np.float32).reshape(shape)
    directory.mkdir(parents=True)
    return export_bundle(recipe.build_network(), recipe, example, directory).directory
