"""Against two tiny models that nnU-Net trained, and its own predictions: see nnunet/."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import oncontour
from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.measures import compute_dice
from oncontour_core.imaging.nifti import read_nifti
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.resampling import resample_mask
from oncontour_models.bundles.bundle import open_bundle
from oncontour_models.training.nnunet.importing import ImportOptions, import_model
from oncontour_models.training.nnunet.orientation import check_orientation
from oncontour_models.training.nnunet.trained_model import read_trained_model
from tests.support import scans
from tests.support.environment import ONCONTOUR_COMMAND, run_program
from tests.support.errors import raises_code
from tests.support.models import write_nifti

CT, MR = (Path(__file__).parent / "nnunet" / name for name in ("3d_fullres", "2d"))


def run_import(directory, out, *, reference=None, prediction=None, **options):
    defaults = {
        "labels": ["1=GTVp"],
        "site": "test",
        "modality": None,
        "licence": "",
        "mirrors": True,
    }
    trained = read_trained_model(directory, [], "checkpoint_final.pth")
    prediction = prediction or directory / "prediction.nii.gz"
    return import_model(
        trained,
        ImportOptions(**defaults | options),
        reference or directory / "reference.nii.gz",
        prediction,
        out,
    )


def write_dicom(directory):
    scan = read_nifti(CT / "reference.nii.gz")
    steps = scan.grid.steps_zyx_mm[[1, 2, 0]]  # the thick slices, as a scanner would write them
    voxels = scan.voxels.transpose(1, 2, 0).astype(np.int16)
    image = Image(voxels, Grid.regular(voxels.shape, scan.grid.origins_mm[0], steps))
    return scans.write_directory(ct_slices(image), directory)


def write_flipped_headers(directory, axis):
    """Write the same arrays in the same box, under headers that reverse one axis."""
    paths = {}
    for name in ("reference", "prediction"):
        image = read_nifti(CT / f"{name}.nii.gz")
        direction, shape = np.eye(3)[axis], image.grid.shape_zyx
        origin = image.grid.index_to_patient(direction * (shape[axis] - 1))
        grid = Grid.regular(shape, origin, image.grid.steps_zyx_mm * (1 - 2 * direction)[:, None])
        paths[name] = directory / f"{name}.nii"
        write_nifti(paths[name], image.voxels, grid)
    return paths


@pytest.mark.parametrize("axis", range(3))
def test_flipped_reference_is_refused(tmp_path, axis):
    files = write_flipped_headers(tmp_path, axis)
    with raises_code("orientation_mismatch", UnusableInput):
        run_import(CT, tmp_path / "out", **files, training_scans=(CT / "reference.nii.gz",))
    with raises_code("orientation_unverified", UnusableInput):
        run_import(CT, tmp_path / "out", **files, mirrors=False)
    model = shutil.copytree(CT, tmp_path / "model")
    (model / "fold_1/validation").mkdir()
    shutil.copy(CT / "prediction.nii.gz", model / "fold_1/validation")
    with raises_code("orientation_mismatch", UnusableInput):
        run_import(model, tmp_path / "out", **files)


def test_model_trained_without_a_mirror_axis_needs_evidence():
    trained = read_trained_model(CT, [], "checkpoint_final.pth")
    grid = read_nifti(CT / "reference.nii.gz").grid
    with raises_code("orientation_unverified", UnusableInput):
        check_orientation(replace(trained, mirror_axes=[0, 1]), grid, [], mirrors=True)
    turned = Grid.regular(grid.shape_zyx, (1, 2, 3), grid.steps_zyx_mm[[1, 0, 2]])
    with raises_code("slice_axis_mismatch", UnusableInput):
        check_orientation(trained, turned, [], mirrors=True)
    default = Grid.regular(grid.shape_zyx, (0, 0, 0), np.eye(3)[::-1])
    with raises_code("default_header", UnusableInput):
        check_orientation(trained, default, [], mirrors=False)


def test_header_that_contradicts_the_dicom_scan_fails_the_proof(tmp_path):
    files = write_flipped_headers(tmp_path, 2)
    with raises_code("prediction_mismatch", UnusableInput, match=r"Dice of only 0\.[0-5]"):
        run_import(CT, tmp_path / "out", **files, dicom=write_dicom(tmp_path / "ct"))


def test_imported_model_draws_on_dicom_what_nnunet_drew_on_nifti(tmp_path):
    files = ["--reference", CT / "reference.nii.gz", "--prediction", CT / "prediction.nii.gz"]
    labels = ["--label", "node=GTVn", "--label", "1=GTVp"]
    run_program(
        ONCONTOUR_COMMAND,
        "models",
        "import",
        CT,
        "--out",
        tmp_path / "blobs",
        "--site",
        "test",
        *files,
        *labels,
        "--dicom",
        write_dicom(tmp_path / "reference"),
        "--training-scan",
        CT / "reference.nii.gz",
    )

    prediction = read_nifti(CT / "prediction.nii.gz")
    result = oncontour.segment(write_dicom(tmp_path / "ct"), model=tmp_path / "blobs")
    masks = {name.partition("^")[0]: mask for name, mask in result.masks.items()}
    for name, label in (("GTVp", 1), ("GTVn", 2)):
        expected = resample_mask(
            Mask(prediction.voxels == label, prediction.grid), result.series.grid
        )
        assert compute_dice(masks[name], expected) > 0.98


def test_2d_mr_model_with_a_label_excluded(tmp_path):
    assert run_import(MR, tmp_path / "flat", modality="MR", labels=["2=GTVn"])["GTVn"] > 0.995
    ranges = open_bundle(tmp_path / "flat").manifest.task.validity.training_ranges
    assert 90 < ranges["field_of_view_x_mm"].low < 130


def test_model_that_does_not_repeat_the_prediction_leaves_no_bundle(tmp_path):
    prediction = read_nifti(CT / "prediction.nii.gz")
    write_nifti(tmp_path / "shifted.nii", np.roll(prediction.voxels, 1, axis=0), prediction.grid)
    with raises_code("prediction_mismatch", UnusableInput, match=r"Dice of only 0\.[89]"):
        run_import(CT, tmp_path / "out", prediction=tmp_path / "shifted.nii")
    assert [path.name for path in tmp_path.iterdir()] == ["shifted.nii"]


@pytest.mark.parametrize(
    ("directory", "options", "code", "expected_message"),
    [
        (CT, {"labels": ["3=GTVp"]}, "invalid_label_option", r"1 \(tumour\), 2 \(node\)"),
        (CT, {"labels": ["1=GTVp", "2=GTVp"]}, "invalid_label_option", "each --label once"),
        (CT, {"labels": ["1=A long name"]}, "invalid_import_options", "structures"),
        (MR, {}, "modality_required", "--modality"),
    ],
)
def test_invalid_or_missing_option_is_rejected(
    tmp_path, directory, options, code, expected_message
):
    with raises_code(code, UnusableInput, match=expected_message):
        run_import(directory, tmp_path / "out", **options)


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_directory_cannot_run_code(tmp_path):
    directory = shutil.copytree(CT, tmp_path / "model")
    plans = (directory / "plans.json").read_text()
    (directory / "plans.json").write_text(plans.replace("torch.nn.LeakyReLU", "os.system"))
    with raises_code("unsupported_nnunet_layer", UnusableInput, match=r"uses os\.system"):
        run_import(directory, tmp_path / "out")
    torch.save(FileCreatingPickle(tmp_path / "touched"), directory / "fold_0/checkpoint_final.pth")
    with raises_code("unreadable_nnunet_model", UnusableInput, match="UnpicklingError"):
        run_import(directory, tmp_path / "out")
    assert not (tmp_path / "touched").exists()


def test_several_channels_are_refused(tmp_path):
    path = shutil.copytree(CT, tmp_path / "model") / "dataset.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"channel_names": {0: "CT", 1: "PET"}})
    )
    with raises_code("unsupported_nnunet_inputs", UnusableInput):
        run_import(path.parent, tmp_path / "out")
