import os
import sys
import tomllib
import zipfile
from importlib.metadata import distribution

import pydicom
import pytest
from packaging.requirements import Requirement

from oncontour_models.inference.engines.onnxruntime import CUDA_LIBRARIES
from tests.support import scans
from tests.support.environment import ROOT, run_program
from tests.support.service import get_roi_names

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def resolve_requirements(requirements):
    """Return the installed distributions that `requirements` need, directly or not, by name."""
    pending, visited, resolved = list(map(Requirement, requirements)), set(), {}
    while pending:
        requirement = pending.pop()
        installed = resolved[requirement.name] = distribution(requirement.name)
        for extra in ("", *requirement.extras):
            if (requirement.name, extra) not in visited:
                visited.add((requirement.name, extra))
                pending += [
                    dependency
                    for dependency in map(Requirement, installed.requires or [])
                    if not dependency.marker or dependency.marker.evaluate({"extra": extra})
                ]
    return resolved


@pytest.mark.onnxruntime
def test_gpu_extra_installs_cuda_libraries_without_torch():
    resolved = resolve_requirements(PROJECT["optional-dependencies"]["gpu"])
    file_names = {path.name for installed in resolved.values() for path in installed.files}
    assert {*CUDA_LIBRARIES, "libnvrtc.so.13"} <= file_names
    assert not {"torch", "onnxruntime"} & resolved.keys()


def test_no_marker_drops_a_gpu_requirement_on_another_python():
    assert not any(Requirement(text).marker for text in PROJECT["optional-dependencies"]["gpu"])


def test_runtime_dependencies_have_published_wheels():
    """A local build has the platform tag linux_*, where a published wheel has manylinux*."""
    resolved = resolve_requirements(PROJECT["dependencies"])
    assert "numpy" in resolved
    assert [name for name, item in resolved.items() if "-linux_" in item.read_text("WHEEL")] == []


def test_wheel_contains_all_packages_and_runs_demo(tmp_path):
    run_program(
        [sys.executable], "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")
    packages = {
        path.name for path in (tmp_path / "installed").iterdir() if path.suffix != ".dist-info"
    }
    assert packages == {
        "oncontour",
        *(f"oncontour_{part}" for part in ("core", "models", "service", "worker")),
    }
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "installed")}}
    import_result = run_program(
        [sys.executable], "-c", "import oncontour_models as m; print(m.__file__)", **options
    )
    assert import_result.stdout.startswith(str(tmp_path))

    (tmp_path / "scan.zip").write_bytes(scans.encode_zip(scans.make_thorax_slices()))
    run_program([sys.executable], "-m", "oncontour", "demo", "scan.zip", **options)
    (result,) = tmp_path.glob("out/*/rtstruct.dcm")
    assert get_roi_names(pydicom.dcmread(result)) == ["GTVp^AI"]
