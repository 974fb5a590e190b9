"""Choosing the training rules of a task's anatomical site."""

from oncontour_models.bundles.manifest import Task
from oncontour_models.training.generic_site import TrainingSite
from oncontour_models.training.lung.site import LungTrainingSite
from oncontour_models.training.recipe import supports_lung_synthesis


def get_training_site(task: Task) -> TrainingSite:
    """Return the rules for `task`; the generic ones if its site has none that apply."""
    return LungTrainingSite() if supports_lung_synthesis(task) else TrainingSite()
