import json
import sys

import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image
from typer.testing import CliRunner

from oncontour.cli import app
from oncontour_core.imaging.structures.rtstruct_writer import COLOURS
from tests.support import scans
from tests.support.environment import ONCONTOUR_COMMAND, run_program
from tests.support.service import get_roi_names


def run_segment(*arguments):
    result = CliRunner().invoke(app, ["segment", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return scans.write_directory(
        scans.make_thorax_slices(PatientName="[/red]\x1b[2J^:smile:"), tmp_path / "a scan"
    )


def test_segment_writes_every_file_and_shows_a_table(scan, tmp_path):
    output_options = "-o new/rs.dcm --report r.json --picture p.png --nifti m.nii --seg s.dcm"
    exit_code, output = run_segment(scan, *output_options.split())
    assert exit_code == 0
    (lesion,) = json.loads((tmp_path / "r.json").read_text())["structures"]
    assert get_roi_names(pydicom.dcmread("new/rs.dcm")) == [lesion["name"]]
    assert f"GTVp^AI  right  {lesion['volume_cc']:.1f}" in output
    assert "[/red]" in output
    assert "\x1b[2J" not in output
    assert nibabel.load("m.nii").get_fdata().sum() == pydicom.dcmread("s.dcm").pixel_array.sum() > 0
    with Image.open("p.png") as preview:
        axial = np.asarray(preview)[40:, : preview.width // 3]
    columns = np.nonzero((axial == COLOURS[0]).all(axis=-1))[1]
    # The patient's right is on the image's left.
    assert 0 < columns.min() < columns.max() < axial.shape[1] / 2


def test_existing_output_is_refused_and_unchanged(scan, tmp_path):
    (tmp_path / "rs.dcm").write_text("another patient's")
    exit_code, output = run_segment(scan, "-o", "rs.dcm")
    assert (exit_code, "exists" in output) == (2, True)
    assert (tmp_path / "rs.dcm").read_text() == "another patient's"


def test_refusal_exits_2_with_report_and_no_rtstruct(scan, tmp_path):
    (scan / "020.dcm").unlink()
    exit_code, output = run_segment(scan, "-o", "rs.dcm", "--report", "r.json")
    assert (exit_code, "Refused: 1 slice is missing" in output) == (2, True)
    assert json.loads((tmp_path / "r.json").read_text())["status"] == "refused"
    assert not (tmp_path / "rs.dcm").exists()


def test_missing_scan_or_model_gives_message_and_exit_code(scan):
    assert run_segment("nowhere.zip", "-o", "a.dcm") == (
        2,
        "Refused: nowhere.zip cannot be read: No such file or directory.\n",
    )
    assert run_segment(scan, "-o", "a.dcm", "--model", "liver") == (
        2,
        "Refused: There is no model 'liver'. There is: lung-ct.\n",
    )
    exit_code, output = run_segment(scan, "-o", "a.dcm", "--model", scan)
    assert (exit_code, "manifest.json cannot be read" in output) == (1, True)


@pytest.mark.parametrize(
    "command",
    [
        "segment scan -o a.dcm --series 1 --series 2",
        "segment scan -o a.dcm --output=b.dcm",
        "evaluate lung-ct --data a --out b --series T1 --series T2",
        "train lung-ct-compact --data a --data b",
        "models list --config a --config b",
    ],
)
def test_repeated_single_valued_option_is_refused(command):
    result = CliRunner().invoke(app, command.split())
    assert (result.exit_code, "takes one value" in result.output) == (2, True)


def test_multiple_patients_are_named_on_terminal_but_not_in_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slices = [scans.make_thorax_slices(PatientID=f"ID-{name}")[:3] for name in "ABC"]
    scans.write_directory([dataset for series in slices for dataset in series], tmp_path / "export")
    exit_code, output = run_segment("export", "-o", "rs.dcm", "--report", "r.json")
    assert (exit_code, "Patient 3: PHANTOM^THORAX (ID-C)" in output) == (2, True)
    report = (tmp_path / "r.json").read_text()
    assert ("3 patients" in report, "ID-C" in report) == (True, False)


def test_help_imports_no_numerical_library():
    result = run_program([sys.executable, "-X", "importtime", "-m", "oncontour"], "--help")
    assert "segment" in result.stdout
    assert "numpy" not in result.stderr


def test_demo_uses_temporary_service_and_ignores_site_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("ONCONTOUR_DATA_DIR", str(tmp_path / "real"))
    output = run_program(ONCONTOUR_COMMAND, "demo", cwd=tmp_path).stdout
    paths = dict(line.split(": ") for line in output.splitlines() if str(tmp_path) in line)
    assert get_roi_names(pydicom.dcmread(paths["RTSTRUCT"])) == ["GTVp^AI"]
    with Image.open(paths["Picture"]) as preview:
        assert preview.format == "PNG"
    assert not (tmp_path / "real").exists()
