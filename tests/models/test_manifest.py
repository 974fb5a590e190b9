"""A task's inputs and structure settings, and the rules that are chosen from it."""

import json
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Grid, Image
from oncontour_models.bundles.bundle import MANIFEST_FILE, open_bundle
from oncontour_models.inference.preprocessing import preprocess_scan
from oncontour_models.inference.sites import get_site
from tests.support.errors import raises_code
from tests.support.models import make_model_metadata, make_two_input_model

STORED_DIRECTORIES = sorted((Path(__file__).parent / "stored").iterdir())
MR_INPUT = {
    "name": "t2",
    "modality": "MR",
    "z_score": "volume",
    "channels": [{"low": -3, "high": 3}],
}


@pytest.mark.parametrize("directory", STORED_DIRECTORIES, ids=lambda path: path.name)
def test_stored_manifest_has_one_input_and_serialises_with_its_keys(directory):
    manifest, stored = open_bundle(directory).manifest, (directory / MANIFEST_FILE).read_bytes()
    assert json.loads(manifest.model_dump_json(exclude_unset=True)) == json.loads(stored)
    (spec,) = manifest.task.inputs
    assert (spec.modality, spec.channels) == (manifest.task.modality, manifest.task.channels)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"input_name": "contrast"}, "different names"),
        ({"series": None}, "own series selector"),
        ({"series": "Contrast"}, "own series selector"),
        ({"additional_inputs": [MR_INPUT | {"z_score": "none"}]}, "z_score must be set"),
        ({"nnunet": {"axes": "SPL", "padding": 0}}, "cannot be combined"),
        ({"structure_settings": {"CTV": {}}}, "names CTV"),
    ],
)
def test_inconsistent_task_is_rejected(changes, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        make_two_input_model(**changes)


def test_structure_settings_override_only_their_own_keys_and_structure():
    settings = {"GTVn": {"min_volume_cc": 0, "doubt_below": 0.2}}
    task = make_two_input_model(structure_settings=settings).task
    assert task.get_clean_up("GTVp") == task.clean_up
    assert task.get_clean_up("GTVn").model_dump() == task.clean_up.model_dump() | settings["GTVn"]


def test_lung_rules_apply_only_to_lung_ct():
    changes = ({}, {"site": "brain"}, {"modality": "MR", "z_score": "body"})
    names = [get_site(make_model_metadata(**change).task).name for change in changes]
    assert names == ["lung", "generic", "generic"]


def test_additional_input_is_normalised_separately_and_aligned_in_patient_space():
    task = make_two_input_model(additional_inputs=[MR_INPUT]).task
    ct = Image(np.zeros((10, 30, 60), np.float32), Grid.axial((10, 30, 60), (0, 0, 0), (3, 2, 2)))
    sagittal = Grid.regular((20, 40, 70), (30, -35, 20), [(-3, 0, 0), (0, 0, -1), (0, 1, 0)])
    x_mm = np.array([sagittal.compute_slice_points_mm(z)[..., 0] for z in range(20)])
    mr = Image((500 + 7 * x_mm).astype(np.float32), sagittal)
    first, second = preprocess_scan(ct, task, additional_scans=[mr]).images
    assert second.grid is first.grid
    assert not first.voxels.any()
    row_mm = first.grid.compute_slice_points_mm(5)[15, :, 0]
    expected = (row_mm - x_mm.mean()) / x_mm.std()
    assert second.voxels[5, 15, 20:40] == pytest.approx(expected[20:40], abs=0.01)
    assert second.voxels[5, 15, [0, -1]] == pytest.approx([-3, -3], abs=1e-4)
    with raises_code("input_missing", UnusableInput, match="'t2'"):
        preprocess_scan(ct, task)
