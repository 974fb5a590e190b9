import pytest

from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.training.cache import preprocess_cases
from oncontour_models.training.recipe import load_recipe
from tests.support import models


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return models.write_thorax_cases(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def recipe():
    return load_recipe("lung-ct-compact", models.SMALL_LUNG_OVERRIDES)


@pytest.fixture(scope="session")
def cases(data, recipe, tmp_path_factory):
    inventory, cache = (
        discover_cases(recipe.make_case_selection(data)),
        tmp_path_factory.mktemp("cache"),
    )
    prepared = preprocess_cases(
        inventory, recipe.task, cache, phantom_count=1, on_case=lambda *_: None
    )
    return {case.name: case for case in prepared}
