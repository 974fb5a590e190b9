import json
import shutil

import numpy as np
import pydicom
import pytest
import trustme

from oncontour.commands import console
from oncontour.commissioning import targets
from oncontour.commissioning.phantoms import SentPhantom, check_contour, evaluate_phantom
from oncontour.commissioning.record import Tolerances, read_accepted_record, save_record
from oncontour.commissioning.tolerances import check_cases
from oncontour.settings import load_settings
from oncontour_core.imaging.geometry import Grid, Mask
from oncontour_core.imaging.phantom.thorax import lesion_mask, scanner_grid
from oncontour_models.evaluation.scores import Score
from tests.support import scans
from tests.support.environment import ONCONTOUR_COMMAND, find_free_port, run_program
from tests.support.models import write_nifti
from tests.support.patients import MODEL, SHAPE_ZYX, SPACING_ZYX_MM, install_model
from tests.support.service import PlanningSystem, Service, make_route
from tests.support.structure_sets import make_approved_rtstruct

PASSING_SCORE = Score(
    case="A",
    patient="A",
    tumour_cc=9,
    dice=0.9,
    hd95_mm=3,
    volume_difference_cc=0,
    lesions=1,
    missed_lesions=0,
    false_lesions=0,
    seconds=1,
)


@pytest.fixture
def records_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("commission")
    slices = scans.make_thorax_slices(PatientID="<b>7")
    cases = scans.write_directory([*slices, make_approved_rtstruct(slices)], directory / "cases")
    other_slices = scans.make_thorax_slices(PatientID="8", SeriesDescription="Other")
    scans.write_directory(
        [*other_slices, make_approved_rtstruct(other_slices, shift_columns=20)], cases / "other"
    )
    options = ["--series", slices[0].SeriesInstanceUID, "--ignore", "Heart", "--max-hd95-mm", "20"]
    run_program(
        ONCONTOUR_COMMAND, "commission", "--out", directory / "records", "--cases", cases, *options
    )
    return directory / "records"


def test_records_are_saved_compared_and_accepted(records_directory, tmp_path):
    record = read_accepted_record(records_directory)
    assert [phantom.position for phantom in record.phantoms] == ["HFS", "FFS", "HFP", "FFP"]
    for phantom in record.phantoms:
        assert "Sent to COMMISSION" in [check.name for check in phantom.checks]
    stored = json.loads((records_directory / "accepted.json").read_text())
    assert {"made_at", "left_out"} <= stored.keys()
    assert stored["case_checks"][0].keys() == {"name", "expected", "found", "passed"}
    (dice,) = record.cases.values()
    assert dice > 0.7
    assert record.tolerances == Tolerances(min_dice=0.7, max_hd95_mm=20)
    assert [check.passed for check in record.case_checks] == [True] * 3
    assert [name for name, _ in record.exclusions] == ["8 Other"]
    (page,) = records_directory.glob("*/record.html")
    assert record.model.sha256 in page.read_text()
    assert "8 Other" in page.read_text()
    assert "<b>" not in page.read_text()
    assert (page.parent / "cases" / "report.html").exists()

    def save_and_list_findings(new_record, *, accept=False):
        lines, directory = [], shutil.copytree(page.parent, tmp_path / "run", dirs_exist_ok=True)
        exit_code = save_record(
            new_record, read_accepted_record(tmp_path), directory, lines.append, accept=accept
        )
        return exit_code, [line[:28] for line in lines if line.startswith(("Changed", "Failed"))]

    saved = record.model_dump(mode="json")
    saved["phantoms"][2]["volume_cc"] *= 1.1
    saved["model"]["sha256"] = "0" * 64
    saved["versions"]["oncontour"] = "0"
    (tmp_path / "accepted.json").write_text(json.dumps(saved), "utf-8-sig")
    changed = ["Changed: The model's sha256 ", "Changed: HFP: the volume was"]
    assert save_and_list_findings(record) == (3, changed)
    failed = record.model_copy(deep=True)
    failed.phantoms[0].checks[0].passed = False
    assert save_and_list_findings(failed, accept=True)[0] == 1
    failed = record.model_copy(deep=True)
    failed.case_checks[0].passed = False
    assert save_and_list_findings(failed, accept=True)[0] == 1
    assert save_and_list_findings(record, accept=True) == (0, changed)
    assert save_and_list_findings(record) == (0, [])
    assert (
        save_and_list_findings(record.model_copy(update={"tolerances": Tolerances(min_dice=0.1)}))[
            0
        ]
        == 3
    )


def test_poor_case_fails_the_command_and_is_not_accepted(tmp_path, monkeypatch):
    install_model(tmp_path / "models")
    monkeypatch.setenv("ONCONTOUR_MODELS_DIR", str(tmp_path / "models"))
    grid, voxels = Grid.axial(SHAPE_ZYX, (0, 0, 0), SPACING_ZYX_MM), np.zeros(SHAPE_ZYX)
    voxels[3:7, 10:15, 10:15] = 1
    write_nifti(tmp_path / "cases/A.nii", 400 * voxels, grid)
    write_nifti(tmp_path / "cases/A_mask.nii", np.roll(voxels, 2, axis=2), grid)
    options = ["--model", MODEL, "--cases", tmp_path / "cases", "--out", tmp_path, "--accept"]
    result = run_program(ONCONTOUR_COMMAND, "commission", *options, check=False)
    assert (result.returncode, read_accepted_record(tmp_path)) == (1, None), result.stderr
    assert "Failed: A, Dice: 0.600" in result.stdout
    (page,) = tmp_path.glob("*/record.html")
    assert "FAILED" in page.read_text()


@pytest.mark.parametrize(
    ("score_overrides", "tolerances", "expected"),
    [
        ({}, {}, []),
        ({"dice": 0.59}, {}, ["B, Dice"]),
        ({"dice": 0.59}, {"min_dice": 0.5}, []),
        ({"dice": 0.59}, {"min_dice": 0.5, "min_mean_dice": 0.8}, ["Mean Dice"]),
        ({"hd95_mm": 12}, {"max_hd95_mm": 10}, ["B, HD95"]),
        ({"dice": 0, "hd95_mm": None}, {"min_dice": 0, "max_hd95_mm": 10}, ["B, HD95"]),
        ({"dice": None, "false_lesions": 1}, {}, ["B, false lesions"]),
        ({"false_lesions": 1}, {"max_false_lesions": 1}, []),
    ],
)
def test_case_outside_tolerance_fails_its_check(score_overrides, tolerances, expected):
    scores = [
        PASSING_SCORE,
        PASSING_SCORE.model_copy(update={"case": "B", "patient": "B"} | score_overrides),
    ]
    checks = check_cases(scores, Tolerances(**{"min_dice": 0.7} | tolerances))
    assert [check.name for check in checks if not check.passed] == expected


def test_each_structure_has_its_own_checks_and_summary(capsys):
    scores = [
        PASSING_SCORE.model_copy(update={"structure": structure, "dice": dice})
        for structure, dice in (("GTVp", 0.99), ("GTVn", 0.65))
    ]
    checks = check_cases(scores, Tolerances(min_dice=0.7, min_mean_dice=0.8))
    failed_names = [check.name for check in checks if not check.passed]
    assert failed_names == ["A, GTVn, Dice", "Mean Dice, GTVn"]
    console.print_scores(scores)
    primary_line, nodal_line = capsys.readouterr().out.splitlines()
    assert primary_line.startswith("GTVp: Mean Dice on 1 patients: 0.99")
    assert nodal_line.startswith("GTVn: Mean Dice on 1 patients: 0.65")


def test_route_with_api_key_and_tls_is_checked_for_each_delivery(tmp_path):
    authority, tps, api_key = trustme.CA(), PlanningSystem(), "a-key-of-sixteen-or-more"
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    output_directory, config = tmp_path / "records", tmp_path / "serve.toml"
    with (
        tps.run_scp(),
        Service(
            tmp_path,
            routes=[make_route(port=tps.port), make_route("DOWN", port=find_free_port())],
            http={"api_keys": {"a": api_key}},
            dicom={"tls": {"certificate": pem, "key": pem}},
        ),
    ):
        options = [
            "--route",
            "ONCONTOUR",
            "--accept",
            "--ca",
            ca,
            "--config",
            config,
            "--out",
            output_directory,
        ]
        run_program(ONCONTOUR_COMMAND, "commission", *options)

        settings = load_settings(config)
        unreachable_route = settings.routes_by_title["DOWN"]
        added_destination = unreachable_route.destination_nodes[0].model_copy(
            update={"ae_title": "ADDED"}
        )
        unreachable_route = unreachable_route.model_copy(
            update={"destination_nodes": (*unreachable_route.destination_nodes, added_destination)}
        )
        with targets.open_running_target(
            settings, unreachable_route, "COMMISSION", None, ca
        ) as target:
            target.send_slices(slices := scans.make_thorax_slices())
            phantom, _ = evaluate_phantom(
                target, SentPhantom("HFS", scans.make_coarse_thorax(), slices), tmp_path
            )
    failed_checks = [check.name for check in phantom.checks if not check.passed]
    assert [name for name in failed_checks if name.startswith("Sent")] == [
        "Sent to TPS",
        "Sent to ADDED",
    ]
    assert read_accepted_record(output_directory).route == "ONCONTOUR"
    for path in output_directory.glob("*/*-rtstruct.dcm"):
        ((_, delivered),) = tps.list_received([pydicom.dcmread(path)])
        assert path.read_bytes().endswith(delivered)
    assert len(list(output_directory.glob("*/*-rtstruct.dcm"))) == 4


def test_mirrored_or_shifted_contour_fails_its_checks():
    reference = lesion_mask(scanner_grid(**scans.COARSE_GRID_OPTIONS))

    def list_failed_checks(voxels):
        return [
            check.name
            for check in check_contour(Mask(voxels, reference.grid), reference)
            if not check.passed
        ]

    assert list_failed_checks(reference.voxels) == []
    assert list_failed_checks(reference.voxels[:, :, ::-1]) == ["Side", "Centre", "Dice"]
    assert "Centre" in list_failed_checks(np.roll(reference.voxels, 1, axis=0))
