import json
import shutil
import subprocess
import sys
import tomllib
import zipfile

import numpy as np
import pytest
import torch
from scipy.special import expit, logit

import oncontour
from oncontour_core.errors import UnusableInput, UnusableModel
from oncontour_models.bundles.bundle import open_bundle
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.evaluation.scores import Score, read_scores
from oncontour_models.inference.engines.torchscript import read_network
from oncontour_models.training.cache import preprocess_cases
from oncontour_models.training.calibration import fit_calibration
from oncontour_models.training.distributed import DistributedContext
from oncontour_models.training.export import check_parity
from oncontour_models.training.loop import run_training_loop
from oncontour_models.training.optimiser import Float32Muon, compute_learning_rate
from oncontour_models.training.recipe import BUILT_IN_RECIPES_DIRECTORY, Recipe, load_recipe
from oncontour_models.training.sampling.crop_sampler import CropSampler
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.trainer import Trainer
from tests.support import models, scans
from tests.support.environment import (
    ONCONTOUR_COMMAND,
    SHARED_DATA,
    isolate_command,
    run_program,
    wait_until,
)
from tests.support.errors import raises_code
from tests.support.service import Service

CPU = torch.device("cpu")


def make_trainer(recipe, cases, device=CPU):
    return Trainer(
        recipe, CropSampler(list(cases.values()), recipe, device), DistributedContext(device)
    )


def make_train_arguments(data, out, *changes):
    sets = (
        word for change in (*models.SMALL_LUNG_OVERRIDES, *changes) for word in ("--set", change)
    )
    return ["train", "lung-ct-compact", "--data", str(data), "--out", str(out), *sets]


def test_resumed_run_is_the_same_run(cases, recipe, tmp_path):
    uninterrupted, stopped, resumed = (make_trainer(recipe, cases) for _ in range(3))
    for trainer in (uninterrupted, stopped):
        trainer._wrapper.network.head.bias.data[0] = -1  # so that it has false positives
        for _ in range(3):
            trainer.step(0.1)
    torch.save(stopped.state_dict(), tmp_path / "checkpoint")
    resumed.load_state_dict(torch.load(tmp_path / "checkpoint", weights_only=True))
    for trainer in (uninterrupted, resumed):
        for progress in (0.5, 0.6, 0.9):
            trainer.step(progress)
        trainer.flush_step_metrics()
    assert uninterrupted.losses == resumed.losses
    assert uninterrupted.sampler.hard_negatives == resumed.sampler.hard_negatives
    assert uninterrupted.sampler.hard_negatives
    torch.testing.assert_close(
        uninterrupted.ema_network.state_dict(), resumed.ema_network.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loss_falls(cases, recipe, device):
    trainer = make_trainer(recipe, cases, torch.device(device))
    for _ in range(80):
        trainer.step(0)
    assert np.mean(trainer.losses[-20:]) < 0.85 * np.mean(trainer.losses[:20])


def test_deep_supervision_teaches_each_coarser_stage_the_tumour_and_the_lungs(cases, recipe):
    trainer = make_trainer(recipe, cases)
    wrapper = trainer._wrapper
    crop = trainer.sampler.draw_crop(recipe.task.window_zyx, RandomSource([1], CPU))
    ((tumour, lungs),) = wrapper.build_targets([crop])
    assert (lungs >= tumour).all()
    assert crop.values[lungs > tumour].median() < -400 < crop.values[lungs == 0].quantile(0.9)
    before = [head.weight.clone() for head in wrapper.heads]
    trainer.step(0)
    assert [
        (head.weight != old).all() for head, old in zip(wrapper.heads, before, strict=True)
    ] == [True] * 3
    assert trainer.ema_network.state_dict().keys() == recipe.build_network().state_dict().keys()


def test_weight_selection_best_keeps_the_weights_of_the_best_validation(cases, tmp_path):
    changes = [
        "schedule.steps=3",
        "schedule.validations=3",
        "schedule.keep=best",
        "schedule.optimiser=adam",
    ]
    trainer = make_trainer(
        load_recipe("lung-ct-compact", [*models.SMALL_LUNG_OVERRIDES, *changes]), cases
    )
    biases, dices = [], iter([0.2, 0.7, 0.4, 0.7])

    def validate():
        biases.append(trainer.ema_network.head.bias.tolist())
        return [Score.model_construct(patient="A", dice=next(dices))]

    run_training_loop(
        trainer,
        tmp_path / "checkpoint",
        time_budget_minutes=None,
        validate=validate,
        on_progress=print,
    )
    assert biases[3] == biases[1] != biases[2]


def test_papers_recipes_have_the_papers_settings():
    lung, npc = (load_recipe(name).schedule for name in ("lung-ct-paper", "npc-mr-paper"))
    assert (lung.epochs, lung.batch_size, lung.patch_size_zyx, lung.weight_decay) == (
        500,
        4,
        (32, 256, 256),
        1e-4,
    )
    assert [compute_learning_rate(lung, 1, progress) for progress in (0, 0.5)] == [
        1e-3,
        1e-3 * 0.5**0.9,
    ]
    assert (npc.epochs, npc.batch_size, npc.patch_size_zyx) == (600, 6, (1, 512, 512))
    assert [compute_learning_rate(npc, 1, epoch / 600) for epoch in (399, 401)] == [1e-4, 1e-5]
    assert lung.optimiser == npc.optimiser == "adam"


def test_case_is_prepared_again_only_when_its_files_change(data, recipe, tmp_path):
    directory, done = shutil.copytree(data, tmp_path / "data"), []

    def preprocess():
        done.clear()
        inventory = discover_cases(recipe.make_case_selection(directory))
        preprocess_cases(
            inventory,
            recipe.task,
            tmp_path / "cache",
            phantom_count=0,
            on_case=lambda n, _: done.append(n),
        )
        return len(done), [name for name, _ in inventory.excluded]

    assert [preprocess(), preprocess()] == [(7, []), (0, [])]
    image = directory / "images/B.nii.gz"
    image.write_bytes(image.read_bytes()[:20000])
    assert preprocess() == (1, ["B"])


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_float32_muon_takes_the_steps_of_torchs_muon(shape):
    torch.manual_seed(0)
    start, gradients, steps = torch.randn(shape), torch.randn(3, *shape), []
    for muon in (Float32Muon, torch.optim.Muon):
        matrix = start.clone()
        optimiser = muon([matrix], lr=0.1, weight_decay=0.3, adjust_lr_fn="match_rms_adamw")
        for gradient in gradients:
            matrix.grad = gradient
            optimiser.step()
        steps.append(matrix - start)
    assert torch.dist(*steps) < 0.03 * steps[1].norm()


def test_average_has_a_time_constant_of_a_tenth_of_the_steps(cases, recipe):
    trainer = make_trainer(recipe, cases)
    network = trainer._wrapper.network
    expected = {key: value.clone() for key, value in network.state_dict().items()}
    expected = {key: value for key, value in expected.items() if value.is_floating_point()}
    for step in (1, 2, 3):
        trainer.step(0)
        for key, value in expected.items():
            value.lerp_(network.state_dict()[key], 1 / (1 + step / 10))
    actual = trainer.ema_network.state_dict()
    torch.testing.assert_close({key: actual[key] for key in expected}, expected, rtol=0, atol=1e-7)


def test_recipe_is_written_with_its_documented_keys():
    path = BUILT_IN_RECIPES_DIRECTORY / "lung-ct.toml"
    recipe, tables = load_recipe("lung-ct"), tomllib.loads(path.read_text())
    written = json.loads(recipe.model_dump_json())
    for table in ("mix", "augmentation", "schedule", "data"):
        assert tables[table].items() <= written[table].items()
    assert Recipe.model_validate(written) == recipe


def test_calibration_recovers_a_known_line():
    probabilities = np.linspace(0.5, 0.99, 80)
    line = fit_calibration(
        list(zip(probabilities, expit(1.5 * logit(probabilities) - 3), strict=True))
    )
    assert (line.slope, line.intercept) == pytest.approx((1.5, -3), abs=0.02)
    assert fit_calibration([(0.9, 0.8)] * 5) is None


def test_command_resumes_after_a_kill_and_writes_a_bundle_that_serves_and_fine_tunes(
    data, recipe, tmp_path
):
    out, directory = tmp_path / "new", tmp_path / "new.run"
    command = [*ONCONTOUR_COMMAND, *make_train_arguments(data, out)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as first:
        wait_until((directory / "fold-0/checkpoint.pt").exists)
        first.kill()
    assert not out.exists()
    assert "other settings or cases" in run_program(command, "--set", "seed=1", check=False).stderr
    second = run_program(command)
    assert "step 2 " not in second.stderr
    assert "step 40 " in second.stderr
    (left_out,) = json.loads((directory / "plan.json").read_text())["left_out"]
    assert (
        {score.patient for score in read_scores(directory / "scores.csv")} == set(left_out) != set()
    )
    assert (directory / "fold-0/curves.png").read_bytes().startswith(b"\x89PNG")
    assert not (directory / "cases").exists()

    bundle = open_bundle(out)
    assert "40 steps" in bundle.read_card()
    assert not any(f"| {patient}" in bundle.read_card() for patient in ("A_", "B ", "C "))
    result = oncontour.segment(
        scans.write_directory(scans.make_thorax_slices(), tmp_path / "ct"), model=out
    )
    assert result.report.model.sha256 == bundle.sha256
    with raises_code("export_mismatch", UnusableModel):
        check_parity(bundle, recipe.build_network().eval(), np.ones((1, 2, 16, 64, 80), np.float32))
    assert "exists" in run_program(command, check=False).stderr
    kept = out.rename(tmp_path / "kept")
    assert (
        "other settings" in run_program(command, "--set", "schedule.steps=50", check=False).stderr
    )
    kept.rename(out)

    changes = ("schedule.steps=1", "schedule.learning_rate=1e-6", "seed=5")
    run_program(
        ONCONTOUR_COMMAND,
        *make_train_arguments(data, tmp_path / "tuned", *changes),
        "--from",
        out,
        "--fold",
        0,
    )
    tuned = torch.load(tmp_path / "tuned.run/fold-0/weights.pt")["head.weight"]
    torch.testing.assert_close(
        tuned, read_network(bundle).state_dict()["head.weight"], atol=1e-4, rtol=0
    )


@pytest.mark.needs("network namespaces")
def test_two_processes_train_folds_that_are_served_as_an_ensemble(data, tmp_path):
    """In a namespace, because torchrun's store listens on every interface."""
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "-m",
        "oncontour",
    ]
    changes = (
        "network=Unet2.5D-compact",
        "schedule.epochs=3",
        "schedule.batch=1",
        "schedule.validations=1",
    )
    done = run_program(
        isolate_command("env", "GLOO_SOCKET_IFNAME=lo", *torchrun),
        *make_train_arguments(data, tmp_path / "two", *changes),
        "--folds",
        2,
    )
    assert done.stdout.count("Bundle:") == 1
    scores = read_scores(tmp_path / "two.run/scores.csv")
    assert sorted(score.case for score in scores) == ["A_1", "A_2", "B", "C", "normal", "slab"]
    assert len({score.fold for score in scores if score.patient == "A"}) == 1
    for fold in (0, 1):  # an epoch is shared between the two
        trained_on = sum(score.fold != fold for score in scores)
        result = json.loads((tmp_path / f"two.run/fold-{fold}/result.json").read_text())
        assert result["steps"] == 3 * -(-trained_on // 2)
    assert "ensemble of 2 folds" in open_bundle(tmp_path / "two").read_card()


@pytest.mark.shared
def test_dicom_export_of_mr_trains_a_model_that_contours_mr(tmp_path, monkeypatch):
    for archive in SHARED_DATA.glob("mr-dicom/*.zip"):
        with zipfile.ZipFile(archive) as files:
            files.extractall(tmp_path / "export" / archive.stem)
    scan, installed = SHARED_DATA / "mr-dicom/STS_024.zip", tmp_path / "installed"
    options = ["--data", tmp_path / "export", "--roi", "GTV_Mass"]
    changes = [
        "network=U-Net-compact",
        "schedule.steps=350",
        "schedule.crop_zyx=[1,48,48]",
        "task.window_zyx=[1,64,64]",
    ]
    run_program(
        ONCONTOUR_COMMAND,
        "train",
        "npc-mr-compact",
        *options,
        "--out",
        tmp_path / "mr",
        *(f"--set={change}" for change in changes),
    )
    run_program(
        ONCONTOUR_COMMAND, "evaluate", tmp_path / "mr", *options, "--out", tmp_path / "scores"
    )
    assert np.median([score.dice for score in read_scores(tmp_path / "scores/scores.csv")]) > 0.5

    monkeypatch.setenv("ONCONTOUR_MODELS_DIR", str(installed))
    with Service(tmp_path, worker={"lanes": 2}) as service:

        def post(**query):
            return service.http.post("/segment", content=scan.read_bytes(), params=query).json()

        assert "docs/training.md" in post()["detail"]
        run_program(ONCONTOUR_COMMAND, "models", "add", tmp_path / "mr")
        job, report = post(), oncontour.segment(scan).report
        assert "is MR" in post(model="lung-ct")["detail"]
        assert service.http.get("/readyz").json()["workers"] == 2
    assert (job["status"], job["model"]["name"]) == ("contoured", "npc-mr")
    assert [structure.volume_cc for structure in report.structures] == [
        structure["volume_cc"] for structure in job["structures"]
    ]


def test_recipe_as_notepad_saves_it_is_the_same_recipe(tmp_path):
    (tmp_path / "mine.toml").write_text(
        (BUILT_IN_RECIPES_DIRECTORY / "lung-ct-compact.toml").read_text(),
        "utf-8-sig",
        newline="\r\n",
    )
    assert load_recipe(str(tmp_path / "mine.toml")) == load_recipe("lung-ct-compact")


@pytest.mark.parametrize(
    ("override", "code", "expected_message"),
    [
        ("schedule.bach=3", "invalid_recipe", "schedule.bach"),
        ("schedule.batch_size=3", "invalid_recipe", "schedule.batch_size"),
        ("schedule.crop_zyx=[16, 30, 32]", "invalid_recipe", "multiples of"),
        ("network=DCTR-U-Net", "invalid_recipe", "is 2D"),
        ("network=no.such:network", "invalid_recipe", "cannot be imported"),
        ("task.site=liver", "invalid_recipe", "only for lung"),
        ("task.structures=['GTVp', 'GTVn']", "invalid_recipe", "one structure"),
        ("schedule.steps", "invalid_override", "--set takes"),
        ("name.first=1", "invalid_override", "--set takes"),
    ],
)
def test_invalid_recipe_is_rejected_with_its_cause(override, code, expected_message):
    with raises_code(code, UnusableInput, match=expected_message):
        load_recipe("lung-ct-compact", [override])
