"""Two input series and two structures, each structure visible in only one of the inputs."""

import io
import json
from unittest.mock import Mock

import numpy as np
import pydicom
import pytest
import torch
from pydicom import uid
from torch import nn

import oncontour
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.measures import compute_dice
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.evaluation.scores import read_scores
from oncontour_models.training.distributed import DistributedContext
from oncontour_models.training.export import export_run
from oncontour_models.training.losses import DeepSupervisionWrapper, SegmentationLoss
from oncontour_models.training.recipe import load_recipe
from oncontour_models.training.run import TrainingOptions, train_model
from oncontour_models.training.run_directory import RunDirectory
from tests.support import scans
from tests.support.errors import raises_code
from tests.support.models import write_nifti

CT_GRID = Grid.axial((12, 32, 40), (0, 0, 0), (4, 3, 3))
MR_GRID = Grid.axial((16, 56, 66), (3, -2, 0), (4, 2, 2))
TUMOUR_MM, NODE_MM, OTHER_MM = (-24, 8, 4), (22, -14, -6), (20, 20, 6)
OVERRIDES = [
    f"network={__name__}:build_voxel_classifier",
    "task.modality=CT",
    "task.z_score=none",
    "task.channels=[{low=0, high=400}]",
    "task.additional_inputs=[{name='t2', modality='MR', series='T2', z_score='body', "
    "channels=[{low=-1, high=4}]}]",
    "task.structures=['GTVp', 'GTVn']",
    "task.spacing_zyx_mm=[4, 3, 3]",
    "task.window_zyx=[16, 32, 48]",
    "task.validity.pixel_spacing_mm.high=4",
    "data.validation_share=0",
    "data.left_out=['held-out']",
    "schedule.crop_zyx=[8, 16, 16]",
    "schedule.batch=3",
    "schedule.steps=120",
    "schedule.validations=1",
    "schedule.calibration_crops=2",
    "schedule.optimiser=adam",
    "schedule.learning_rate=0.5",
    "schedule.weight_decay=0",
]
"""Of `npc-mr-compact`."""
RECIPE = load_recipe("npc-mr-compact", [*OVERRIDES, "network=Unet2D-compact"])


def build_voxel_classifier(*, channels, classes, window_zyx):
    return nn.Conv3d(channels, classes, 1)


def make_ball(grid, centre_mm, radius_mm=13):
    positions_mm = grid.index_to_patient(np.argwhere(np.ones(grid.shape_zyx)))
    is_inside = np.linalg.norm(positions_mm - centre_mm, axis=1) < radius_mm
    return Mask(is_inside.reshape(grid.shape_zyx), grid)


def make_image(grid, centre_mm, background):
    voxels = background + 400 * make_ball(grid, centre_mm).voxels
    noise = np.random.default_rng(0).normal(0, 5, grid.shape_zyx)
    return Image((voxels + noise).astype(np.int16), grid)


def write_study(directory, roi_names, *, centres_mm=(TUMOUR_MM, NODE_MM), **t2_tags):
    """The tumour shows only in the CT, and the node only in the T2. The T1 is a distractor."""
    tumour_mm, node_mm = centres_mm
    ct = scans.set_attributes(
        ct_slices(make_image(CT_GRID, tumour_mm, 0)), PatientID=directory.name
    )
    tags = {
        keyword: ct[0].get(keyword)
        for keyword in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID")
    } | {"SOPClassUID": uid.MRImageStorage, "Modality": "MR"}
    files = list(ct)
    for description, centre_mm, overrides in (("T1", OTHER_MM, {}), ("T2", node_mm, t2_tags)):
        slices = ct_slices(make_image(MR_GRID, centre_mm, 300))
        files += scans.set_attributes(slices, SeriesDescription=description, **tags | overrides)
    rois = [
        Roi(name, make_ball(CT_GRID, centre_mm))
        for name, centre_mm in zip(roi_names, centres_mm, strict=False)
        if name
    ]
    if rois:
        content = encode_rtstruct(scans.read_series_from_files(ct), rois, scans.MODEL)
        files += scans.set_attributes([pydicom.dcmread(io.BytesIO(content))], Manufacturer="TPS")
    return scans.write_directory(files, directory)


def discover(directory, *rois):
    return discover_cases(RECIPE.make_case_selection(directory, rois=rois))


def train(recipe, data_directory, run):
    context = DistributedContext(torch.device("cpu"))
    train_model(recipe, discover(data_directory), run, TrainingOptions(), context, Mock())


def assert_case(entry, centres_mm):
    case = entry.load_case()
    for scan, centre_mm in zip(case.scans, (TUMOUR_MM, NODE_MM), strict=True):
        is_bright = scan.voxels > scan.voxels.max() - 200
        np.testing.assert_array_equal(is_bright, make_ball(scan.grid, centre_mm).voxels)
    for label, centre_mm in zip(case.labels, centres_mm, strict=True):
        if centre_mm is None:
            assert label is None
        else:
            np.testing.assert_array_equal(label.voxels, make_ball(CT_GRID, centre_mm).voxels)


def test_model_of_two_inputs_and_two_structures_trains_exports_and_serves(tmp_path):
    recipe, run = load_recipe("npc-mr-compact", OVERRIDES), RunDirectory(tmp_path / "run")
    for name in ("A", "B", "C"):  # their nodes would outvote D's if they counted as background
        write_study(tmp_path / "data" / name, ["GTVp"])
    with raises_code("structure_not_annotated"):
        train(recipe, tmp_path / "data", run)
    for name in ("D", "held-out"):
        write_study(tmp_path / "data" / name, ["GTVp", "GTVn"])
    train(recipe, tmp_path / "data", run)
    scores = read_scores(run.path / "scores.csv")
    assert [score.structure for score in scores if score.dice > 0.8] == ["GTVp", "GTVn"]

    bundle = export_run(run, tmp_path / "bundle")
    assert "Mean Dice of GTVn" in bundle.read_card()
    centres_mm = {"GTVp": NODE_MM, "GTVn": TUMOUR_MM}  # swapped, so position is of no help
    study = write_study(tmp_path / "new", [], centres_mm=tuple(centres_mm.values()))
    result = oncontour.segment(study, model=bundle.directory)
    masks = {name.partition("^")[0]: mask for name, mask in result.masks.items()}
    assert masks.keys() == centres_mm.keys()
    for name, centre_mm in centres_mm.items():
        assert compute_dice(masks[name], make_ball(CT_GRID, centre_mm)) > 0.8


def test_dicom_export_gives_each_input_its_series_and_each_structure_its_rois(tmp_path):
    write_study(tmp_path / "both", ["GTV1", "GTV2"])
    write_study(tmp_path / "node", [None, "GTV2"])
    write_study(tmp_path / "tumour", ["GTV1"])
    write_study(tmp_path / "unregistered", ["GTV1"], FrameOfReferenceUID=uid.generate_uid())
    write_study(tmp_path / "wrong-patient", ["GTV1"], PatientID="another")
    inventory = discover(tmp_path, "GTVn=GTV2")
    expected = {
        "both": (TUMOUR_MM, NODE_MM),
        "node": (None, NODE_MM),
        "tumour": (TUMOUR_MM, None),
    }
    assert [entry.patient for entry in inventory.entries] == list(expected)
    for entry in inventory.entries:
        assert_case(entry, expected[entry.patient])
    reasons = dict(inventory.excluded)
    assert "input t2" in reasons["unregistered Thorax phantom"]
    assert "input t2" in reasons["wrong-patient Thorax phantom"]
    assert ("both T1" in reasons, "both T2" in reasons) == (True, False)


def test_nnunet_layout_gives_each_input_its_channel_and_each_structure_its_value(tmp_path):
    description = {"channel_names": {0: "T2", 1: "CT"}, "labels": {"GTVn": 1, "GTVp": 2}}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    tumour, node = (make_ball(CT_GRID, centre_mm).voxels for centre_mm in (TUMOUR_MM, NODE_MM))
    for name, values in {"a": node + 2 * tumour, "b": 2 * tumour, "c": node}.items():
        write_nifti(tmp_path / f"labelsTr/{name}.nii", values, CT_GRID)
        for channel, voxels in enumerate((node, tumour)):
            write_nifti(tmp_path / f"imagesTr/{name}_000{channel}.nii", 400 * voxels, CT_GRID)
    inventory, outside_mm = discover(tmp_path), (999, 0, 0)
    assert not inventory.excluded
    expected = [(TUMOUR_MM, NODE_MM), (TUMOUR_MM, outside_mm), (outside_mm, NODE_MM)]
    for entry, centres_mm in zip(inventory.entries, expected, strict=True):
        assert_case(entry, centres_mm)

    description["labels"] = {"GTVp": 2}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    (tmp_path / "imagesTr/a_0000.nii").unlink()
    inventory = discover(tmp_path)
    assert [name for name, _ in inventory.excluded] == ["a", "c"]
    assert_case(inventory.entries[0], (TUMOUR_MM, None))


@pytest.mark.parametrize("balanced", [False, True])
def test_structure_that_a_crop_does_not_annotate_adds_no_loss(balanced):
    torch.manual_seed(0)
    compute_loss = SegmentationLoss(balanced=balanced)
    log_odds = torch.randn(2, 2, 4, 4, 4, requires_grad=True)
    is_annotated = torch.tensor([[1.0, 1], [1, 0]])
    labels = torch.rand(2, 2, 4, 4, 4) * is_annotated[:, :, None, None, None]
    compute_loss(log_odds, labels, is_annotated).backward()
    assert torch.equal(log_odds.grad.flatten(2).any(dim=2), is_annotated.bool())
    first_only = torch.tensor([[1.0, 0], [1, 0]])
    torch.testing.assert_close(
        compute_loss(log_odds, labels * first_only[:, :, None, None, None], first_only),
        compute_loss(log_odds[:, :1], labels[:, :1], first_only[:, :1]),
    )


def test_deep_supervision_trains_only_the_annotated_structures():
    schedule = RECIPE.schedule.model_copy(update={"deep_supervision": True})
    recipe = RECIPE.model_copy(update={"schedule": schedule})
    wrapper = DeepSupervisionWrapper(recipe.build_network(), recipe, mixed_precision=False)
    images, targets = torch.rand(1, 2, 2, 32, 32), torch.zeros(1, 2, 2, 32, 32)
    wrapper(images, targets, torch.tensor([[0.0, 1]]))[0].backward()
    assert [head.bias.grad.bool().tolist() for head in wrapper.heads] == [[False, True]] * 3
