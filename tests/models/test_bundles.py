import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from oncontour_core.errors import UnusableModel
from oncontour_core.imaging.geometry import Image
from oncontour_core.imaging.measures import compute_dice
from oncontour_core.imaging.phantom.thorax import lesion_mask
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_models.bundles.bundle import CARD_FILE, MANIFEST_FILE, open_bundle
from oncontour_models.bundles.catalogue import ModelCatalogue
from oncontour_models.inference.engines import load_runtime
from oncontour_models.inference.runtime import RuntimeSettings
from oncontour_models.inference.segmenter import Segmenter
from tests.support import scans
from tests.support.environment import ONCONTOUR_COMMAND, run_program
from tests.support.errors import raises_code

SHIPPED = ModelCatalogue().find_bundle("lung-ct")


@pytest.fixture
def bundle_directory(tmp_path):
    return shutil.copytree(SHIPPED.directory, tmp_path / "mine")


def rewrite_manifest(directory, **changes):
    values = json.loads((directory / MANIFEST_FILE).read_bytes()) | changes
    (directory / MANIFEST_FILE).write_text(
        json.dumps(values, sort_keys=True, indent=7), "utf-8-sig", newline="\r\n"
    )


def test_shipped_bundle_is_small_matches_its_card_and_has_no_local_paths():
    assert sum(path.stat().st_size for path in SHIPPED.directory.iterdir()) <= 25e6
    assert SHIPPED.sha256 in (SHIPPED.directory / CARD_FILE).read_text()
    for name in SHIPPED.manifest.files:
        contents = [SHIPPED.read_weights(name)]
        if name.endswith(".ts"):  # a zip, whose compression would hide a path
            with zipfile.ZipFile(SHIPPED.directory / name) as archive:
                contents += map(archive.read, archive.namelist())
        assert not any(b"site-packages" in content for content in contents), name


def test_hash_depends_on_values_and_not_formatting(bundle_directory):
    rewrite_manifest(bundle_directory)
    assert (
        ModelCatalogue(bundle_directory.parent).find_bundle("mine", sha256=SHIPPED.sha256).directory
        == bundle_directory
    )
    rewrite_manifest(bundle_directory, version="other")
    with raises_code("model_hash_mismatch", UnusableModel):
        ModelCatalogue(bundle_directory.parent).find_bundle("mine", sha256=SHIPPED.sha256)


@pytest.mark.parametrize(
    "change", [{"format": 3}, {"colour": "red"}, {"files": {"../x": "0" * 64}}, {"name": "a/b"}]
)
def test_invalid_manifest_error_names_key(bundle_directory, change):
    rewrite_manifest(bundle_directory, **change)
    with raises_code("invalid_manifest", UnusableModel, match=f"json: {next(iter(change))}"):
        open_bundle(bundle_directory)


@pytest.mark.parametrize(
    ("name", "sha256"),
    [
        ("lung-0.1.0", "0d58a7d1fa7a264c"),
        ("lung-0.2.0", "6e597baeeb780a24"),
        ("imported-mr-0.2.0", "30aebe8d62824af8"),
    ],
)
@pytest.mark.parametrize("engine", ["openvino", "onnxruntime", "torchscript"])
def test_stored_bundle_keeps_its_hash_and_segments(name, sha256, engine):
    """Never change these directories. Their one convolution marks what is brighter than bone."""
    scan = scans.make_coarse_thorax(lesion=False)
    ball = lesion_mask(scan.grid)
    bundle = ModelCatalogue(Path(__file__).parent / "stored").find_bundle(name)
    assert bundle.sha256.startswith(sha256)
    segmenter = Segmenter.load(bundle, RuntimeSettings(engine=engine))
    result = segmenter.segment_scan(
        Image(np.where(ball.voxels, 1200, scan.voxels.clip(max=200)), scan.grid)
    )
    assert (
        compute_dice(union([Roi("", lesion.mask) for lesion in result.lesions], scan.grid), ball)
        > 0.85
    )


def test_altered_weights_are_rejected(bundle_directory):
    with (bundle_directory / "model.onnx").open("ab") as file:
        file.write(b"\0")
    with raises_code("weights_altered", UnusableModel):
        load_runtime(open_bundle(bundle_directory), RuntimeSettings())


@pytest.mark.parametrize(
    ("change", "expected_code"),
    [
        ({"structures": ["GTVp", "GTVn"]}, "logits_shape_mismatch"),
        ({"channels": [{"low": 0.0, "high": 1.0}]}, "network_mismatch"),
    ],
)
def test_manifest_that_mismatches_network_is_rejected(bundle_directory, change, expected_code):
    rewrite_manifest(bundle_directory, task=SHIPPED.manifest.task.model_dump(mode="json") | change)
    with raises_code(expected_code, UnusableModel):
        Segmenter.load(open_bundle(bundle_directory), RuntimeSettings()).warm_up()


def test_models_are_added_listed_shown_and_removed(bundle_directory, tmp_path):
    def run_models_command(*arguments, **options):
        environment = {**os.environ, "ONCONTOUR_MODELS_DIR": str(tmp_path / "installed")}
        return run_program(
            ONCONTOUR_COMMAND, "models", *arguments, env=environment | options, check=False
        )

    assert "already" in run_models_command("add", bundle_directory).stderr
    assert "small letters" in run_models_command("add", bundle_directory, "--name", "../out").stderr
    assert SHIPPED.sha256 in run_models_command("add", bundle_directory, "--name", "custom").stdout
    assert "custom" in run_models_command("list").stdout
    assert SHIPPED.sha256 in run_models_command("show", "custom").stdout
    assert (
        "names custom"
        in run_models_command("remove", "custom", ONCONTOUR_DEFAULT_MODEL="custom").stderr
    )
    assert "shipped" in run_models_command("remove", "lung-ct").stderr
    assert run_models_command("remove", "custom").returncode == 0
    (bundle_directory / "model.ts").write_bytes(b"")
    assert (
        "does not match" in run_models_command("add", bundle_directory, "--name", "custom").stderr
    )
    assert not list((tmp_path / "installed").iterdir())


def test_serving_loads_neither_torch_nor_telemetry(tmp_path):
    (tmp_path / "scan.zip").write_bytes(scans.encode_zip(scans.make_thorax_slices()))
    script = (
        "import oncontour, sys; oncontour.segment('scan.zip'); "
        "print(*(name for name, module in sys.modules.items() if module))"
    )
    loaded = run_program([sys.executable], "-c", script, cwd=tmp_path).stdout.split()
    assert "openvino" in loaded
    assert not {"torch", "openvino_telemetry", "celery", "fastapi"} & set(loaded)
