import numpy as np
import pytest
import torch

import oncontour
from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.phantom.thorax import LESION_CENTRE_MM, lesion_mask
from oncontour_models.bundles.bundle import open_bundle
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.evaluation.scores import read_scores
from oncontour_models.training.cache import preprocess_cases
from oncontour_models.training.cases import CaseKind
from oncontour_models.training.corrections import CorrectionSimulator
from oncontour_models.training.distributed import DistributedContext
from oncontour_models.training.recipe import load_recipe
from oncontour_models.training.sampling.crop_sampler import CropSampler
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.trainer import Trainer
from oncontour_models.training.weights import read_start_weights
from tests.support import models, scans
from tests.support.environment import ONCONTOUR_COMMAND, run_program
from tests.support.errors import raises_code

CPU = torch.device("cpu")
WINDOW = (16, 32, 32)
OVERRIDES = [
    *models.SMALL_LUNG_OVERRIDES,
    "network=Unet2.5D-compact",
    "schedule.steps=2",
    "schedule.batch=1",
    "schedule.validations=1",
    "task.refiner.spacing_zyx_mm=[5.0, 4.0, 4.0]",
    f"task.refiner.window_zyx={list(WINDOW)}",
    "refiner.network=Unet2.5D-compact",
    "refiner.network_options=",
    "refiner.mix.plastic=0",
    f"refiner.schedule.crop_zyx={list(WINDOW)}",
    "refiner.schedule.steps=3",
    "refiner.schedule.batch=3",
    "refiner.schedule.carried=2",
    "refiner.schedule.optimiser=adam",
    "schedule.optimiser=adam",
]
RECIPE = load_recipe("lung-ct", OVERRIDES).refiner_recipe


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory, scan = (
        models.write_thorax_cases(tmp_path_factory.mktemp("data")),
        scans.make_coarse_thorax(),
    )
    box = scan.grid.compute_enclosing_box(np.add(LESION_CENTRE_MM, [[-46], [46]]))
    for kind, voxels in (("images", scan.voxels), ("labels", lesion_mask(scan.grid).voxels)):
        models.write_nifti(directory / kind / "cube.nii.gz", voxels[box], scan.grid.crop(box))
    return directory


@pytest.fixture(scope="module")
def refiner_cases(data_directory, tmp_path_factory):
    inventory, cache = (
        discover_cases(RECIPE.make_case_selection(data_directory)),
        tmp_path_factory.mktemp("c"),
    )
    return preprocess_cases(inventory, RECIPE.task, cache, phantom_count=0, on_case=lambda *_: None)


def test_cube_is_padded_by_reflection_with_its_tumour_near_the_centre(refiner_cases):
    mix = RECIPE.mix.model_copy(update={"cube": 1e9})
    sampler = CropSampler(refiner_cases, RECIPE.model_copy(update={"mix": mix}), CPU)
    crops = [sampler.draw_crop(WINDOW, RandomSource([seed], CPU)) for seed in range(12)]
    assert {crop.transform.case.kind for crop in crops} == {CaseKind.CUBE}
    assert sum(float(crop.label[8, 16, 16]) > 0.5 for crop in crops) >= 7
    last = torch.tensor(crops[0].transform.case.shape_zyx) - 1
    for crop in crops:
        index = crop.index_zyx.movedim(0, -1)
        assert ((index > -1e-3) & (index < last + 1e-3)).all()


def test_simulated_prompts_agree_with_the_label_that_is_learned():
    simulator, random_source = CorrectionSimulator(RECIPE), RandomSource([0], CPU)
    labels, alternatives = torch.zeros(2, 3, 1, *WINDOW)
    labels[..., 4:12, 4:16, 8:24], alternatives[..., 4:12, 12:28, 8:24] = 1, 1
    counts = torch.zeros(2)
    for _ in range(20):
        inputs, targets, reference = simulator.extend_batch(
            torch.zeros(3, 4, *WINDOW), labels, alternatives, random_source
        )
        is_prompted = inputs[:, 2:].flatten(1).any(dim=1)
        assert torch.equal(targets[is_prompted], reference[is_prompted])
        assert torch.equal(targets[:3][~is_prompted[:3]], labels[~is_prompted[:3]])
        counts += inputs[:, 2:].sum(dim=(0, 2, 3, 4))
        for channel, is_right in ((2, targets[:, 0]), (3, 1 - targets[:, 0])):
            prompt = inputs[:, channel]  # the ball of a point may cross the edge
            assert (prompt * is_right).sum() >= 0.5 * prompt.sum()
        simulator.carry_errors(inputs, reference, labels[[0] * 5, 0] > 0, random_source)
        assert simulator.carried[0][:, 2:].flatten(1).any(dim=1).all()
    assert counts.all()


def test_refiner_crops_and_prompts_read_nothing_back_from_the_device(refiner_cases):
    meta = torch.device("meta")
    sampler, random_source = CropSampler(refiner_cases, RECIPE, meta), RandomSource([0], meta)
    crops = [sampler.draw_crop(WINDOW, RandomSource([seed], meta)) for seed in range(20)]
    labels = torch.stack([crop.alternative_label for crop in crops])[:, None]
    simulator = CorrectionSimulator(RECIPE)
    inputs, targets, _ = simulator.extend_batch(
        sampler.build_input_batch(crops), labels, labels, random_source
    )
    simulator.carry_errors(inputs, targets, targets[:, 0] > 0, random_source)
    assert (inputs.shape, simulator.carried[0].shape) == ((22, 4, *WINDOW), (2, 4, *WINDOW))


def test_resumed_refiner_run_is_the_same_run(refiner_cases, tmp_path):
    uninterrupted, resumed = (
        Trainer(RECIPE, CropSampler(refiner_cases, RECIPE, CPU), DistributedContext(CPU))
        for _ in range(2)
    )
    uninterrupted.step(0.1)
    torch.save(uninterrupted.state_dict(), tmp_path / "checkpoint")
    resumed.load_state_dict(torch.load(tmp_path / "checkpoint", weights_only=True))
    for trainer in (uninterrupted, resumed):
        trainer.step(0.5)
        trainer.flush_step_metrics()
    assert uninterrupted.losses == resumed.losses


def test_stages_trained_apart_export_one_bundle_that_serves_and_fine_tunes(
    data_directory, tmp_path
):
    out = tmp_path / "two"
    command = [*ONCONTOUR_COMMAND, "train", "lung-ct", "--data", data_directory, "--out", out]
    command += [f"--set={change}" for change in OVERRIDES]
    run_program(command, "--stage", "refiner")
    assert not out.exists()
    assert "finished earlier" in run_program(command).stderr
    bundle = open_bundle(out)
    assert set(bundle.manifest.files) == {
        f"{stage}.{suffix}"
        for stage in ("model", "refiner")
        for suffix in ("onnx", "ts", "safetensors")
    }
    assert "| Refiner | Unet2.5D-compact" in bundle.read_card()
    assert read_scores(tmp_path / "two.run/scores.csv")
    scan = scans.write_directory(scans.make_thorax_slices(), tmp_path / "ct")
    assert (
        oncontour.segment(scan, model=out, near=LESION_CENTRE_MM).report.model.sha256
        == bundle.sha256
    )

    (out / "refiner.ts").unlink()  # fine-tuning needs no TorchScript
    start = {name: tensor.float() for name, tensor in read_start_weights(bundle, RECIPE).items()}
    trained = torch.load(tmp_path / "two.run/refiner/fold-0/weights.pt")
    torch.testing.assert_close(start, trained, atol=1e-4, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ("refiner=", "both the tables"),
        ("refiner.schedule.crop_zyx=[16, 32, 32]", "must equal task.refiner.window_zyx"),
        ("refiner.schedule.carried=99", "carried must not exceed"),
    ],
)
def test_invalid_refiner_table_is_rejected_with_its_cause(change, expected_message):
    with raises_code("invalid_recipe", UnusableInput, match=expected_message):
        load_recipe("lung-ct", [change])
