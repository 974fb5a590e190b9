"""Directories as clinics export them and as public sets come."""

import io
import json
import zipfile

import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from oncontour_core.imaging.geometry import Grid, Mask
from oncontour_core.imaging.nifti import read_nifti
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.resampling import resample_mask
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_core.imaging.structures.seg_writer import encode_seg
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.datasets.selection import CaseSelection
from oncontour_models.datasets.splits import make_stratified_folds, select_validation_patients
from tests.support import scans
from tests.support.environment import ONCONTOUR_COMMAND, SHARED_DATA, run_program
from tests.support.models import write_nifti

IMAGE = scans.make_noise_image()
TUMOUR = scans.make_asymmetric_mask(IMAGE.grid)
NODE = Mask(np.roll(TUMOUR.voxels, 6, axis=0) & ~TUMOUR.voxels, IMAGE.grid)
MR = {"SOPClassUID": uid.MRImageStorage, "Modality": "MR"}


def make_series(name, **tags):
    return scans.set_attributes(ct_slices(IMAGE), PatientID=name, **tags)


def make_label_files(slices, *names, encode=encode_rtstruct, **tags):
    """The first name is the tumour's."""
    rois = [Roi(name, mask) for name, mask in zip(names, (TUMOUR, NODE), strict=False)]
    dataset = pydicom.dcmread(
        io.BytesIO(encode(scans.read_series_from_files(slices), rois, scans.MODEL))
    )
    return scans.set_attributes([dataset], **{"Manufacturer": "A planning system"} | tags)


def discover(directory, *rois, modality="CT", **options):
    return discover_cases(CaseSelection(directory, modality, rois, **options))


def assert_tumours(inventory, *patients):
    assert sorted(entry.patient for entry in inventory.entries) == list(patients), (
        inventory.excluded
    )
    for entry in inventory.entries:
        case = entry.load_case()
        np.testing.assert_array_equal(case.label.voxels, TUMOUR.voxels)
        np.testing.assert_array_equal(case.scan.voxels, IMAGE.voxels)


@pytest.mark.parametrize(("dtype", "noise"), [("u1", 0), ("i2", 0), ("f4", 1e-3)])
def test_labels_that_are_nearly_whole_numbers(tmp_path, dtype, noise):
    write_nifti(tmp_path / "a.nii", IMAGE.voxels, IMAGE.grid)
    values = TUMOUR.voxels + 7.0 * NODE.voxels
    values += np.random.default_rng(0).normal(0, noise, values.shape)
    mask = nibabel.Nifti1Image(values.T, nibabel.load(tmp_path / "a.nii").affine)
    mask.set_data_dtype(dtype)  # an integer type makes nibabel scale the values
    mask.to_filename(tmp_path / "a_mask.nii")
    assert_tumours(discover(tmp_path, "1"), "a")


def test_one_flat_directory_of_several_patients_and_spellings(tmp_path):
    files = []
    for number, name in enumerate(["GTV", "GTV-1", "gtv_p", "GTVp "]):
        files += (slices := make_series(f"P{number}")) + make_label_files(slices, name, "GTVn")
    files += (slices := make_series("P4")) + make_label_files(
        slices, "GTV p", "GTVn", encode=encode_seg
    )
    scans.write_directory(files[::2] + files[1::2], tmp_path)
    for rois in ((), ("GTVp", "gtv[0-9]", "GTV")):
        inventory = discover(tmp_path, *rois)
        assert_tumours(inventory, "P0", "P1", "P2", "P3", "P4")
    assert inventory.roi_names["GTVn"] == 5
    both = discover(tmp_path, "GTV*").entries[0].load_case().label
    np.testing.assert_array_equal(both.voxels, TUMOUR.voxels | NODE.voxels)


def remove_contours(sets):
    del sets[0].ROIContourSequence[0].ContourSequence
    return sets


@pytest.mark.parametrize(
    ("make", "expected_message"),
    [
        (lambda s: [], "No structure set"),
        (lambda s: make_label_files(s, "GTV_LN", "Heart"), "There is: GTV_LN, Heart"),
        (lambda s: remove_contours(make_label_files(s, "GTV")), "has no contour"),
        (lambda s: make_label_files(s, "GTV", Manufacturer="oncontour"), "own and not approved"),
        (
            lambda s: make_label_files(s, "GTV", encode=encode_seg, Manufacturer="oncontour"),
            "own and not",
        ),
        (lambda s: make_label_files(s, "GTV^AI_CHECK"), "own and not approved"),
        (lambda s: make_label_files(s, "GTV", ApprovalStatus="REJECTED"), "rejected"),
        (lambda s: make_label_files(s, "GTV") + make_label_files(s, "GTV"), "2 files have the ROI"),
        (lambda s: make_label_files(s, "GTV", PatientID="another"), "Patient ID differs"),
        (lambda s: make_label_files(s, "GTV") * bool(s.pop(5)), "missing"),
    ],
)
def test_ambiguous_case_is_excluded_with_its_reason(tmp_path, make, expected_message):
    good, bad = make_series("good"), make_series("bad")
    extra = make(bad)
    scans.write_directory(good + make_label_files(good, "GTV"), tmp_path / "a")
    scans.write_directory(bad + extra, tmp_path / "b")
    inventory = discover(tmp_path, "GTV", "GTV^AI*")
    assert_tumours(inventory, "good")
    assert expected_message in str(inventory.excluded)


def test_approved_set_wins_even_with_our_names_in_it(tmp_path):
    slices = make_series("P")
    approved = make_label_files(slices, "GTVp^AI", ApprovalStatus="APPROVED")
    (tmp_path / "P.zip").write_bytes(
        scans.encode_zip(slices + make_label_files(slices, "x", "GTVp") + approved * 2)
    )
    assert_tumours(discover(tmp_path, "GTVp*"), "P")


def test_name_is_completed_only_where_nothing_else_could_be_meant(tmp_path):
    first, second = make_series("P1"), make_series("P2")
    scans.write_directory(first + make_label_files(first, "GTV_Mass_MR"), tmp_path / "1")
    assert "GTV_Mass_MR" in discover(tmp_path, "GTV_Mass").notes[0]
    assert not discover(tmp_path, "GTV_Ma").entries
    scans.write_directory(second + make_label_files(second, "GTV_Mass_Oedema"), tmp_path / "2")
    assert not discover(tmp_path, "GTV_Mass").entries


def test_directory_shaped_like_nsclc_radiomics(tmp_path):
    for name in ("LUNG1-A", "LUNG1-B"):
        slices, study = make_series(name), tmp_path / "NSCLC-Radiomics" / name / "study"
        scans.write_directory(slices, study / "0.000000-NA")
        scans.write_directory(make_label_files(slices, "GTV-1", "GTV-2"), study / "3.000000-NA")
        scans.write_directory(
            make_label_files(slices, "Neoplasm, Primary", encode=encode_seg),
            study / "300.000000-Segmentation",
        )
    (tmp_path / "metadata.csv").write_text("Series UID,Collection")
    inventory = discover(tmp_path, "GTV-1", ignored=("GTV*",))
    assert_tumours(inventory, "LUNG1-A", "LUNG1-B")
    np.testing.assert_array_equal(inventory.entries[0].load_case().ignored.voxels, NODE.voxels)
    done = run_program(
        ONCONTOUR_COMMAND,
        "train",
        "lung-ct-paper",
        "--data",
        tmp_path,
        "--roi",
        "GTV-1",
        "--dry-run",
    )
    assert "LUNG1-B: LUNG1-B Thorax phantom [GTV-1]" in done.stdout
    assert "GTV-2 (2)" in done.stdout


def test_directory_shaped_like_the_nasopharyngeal_set(tmp_path):
    """Its three sequences share a grid, and its masks may be stored the other way up."""
    flipped = Grid.regular(
        IMAGE.grid.shape_zyx, IMAGE.grid.origins_mm[-1], IMAGE.grid.steps_zyx_mm * [[-1], [1], [1]]
    )
    for name in ("001", "002"):
        for sequence, mask in (("T1", NODE), ("T2", NODE), ("CE-T1", TUMOUR)):
            scans.write_directory(make_series(name, **MR), tmp_path / name / f"{sequence}WI")
            write_nifti(tmp_path / name / f"ROI-{sequence}.nii", mask.voxels[::-1], flipped)
    assert_tumours(discover(tmp_path, modality="MR", series="CE-T1WI"), "001", "002")
    done = run_program(
        ONCONTOUR_COMMAND,
        "train",
        "npc-mr-paper",
        "--data",
        tmp_path,
        "--series",
        "CE-T1WI",
        "--dry-run",
    )
    assert "2 cases of 2 patients; 4 left out" in done.stdout
    (tmp_path / "002/ROI-CE-T1.nii").rename(tmp_path / "002/outline.nii")
    inventory = discover(tmp_path, modality="MR", series="CE-T1WI")
    assert_tumours(inventory, "001")
    assert "share its grid" in str(inventory.excluded)


def test_mask_is_never_given_to_another_patient_on_the_same_grid(tmp_path):
    for name in ("P1", "P2"):
        scans.write_directory(make_series(name), tmp_path / name)
    write_nifti(tmp_path / "P2_mask.nii.gz", TUMOUR.voxels, IMAGE.grid)
    assert_tumours(discover(tmp_path), "P2")


@pytest.mark.parametrize(
    ("image", "mask", "description", "rois"),
    [
        ("images/{}.nii.gz", "labels/{}.nii", None, ["2"]),
        ("sub/{}.nii", "sub/{}_mask.nii.gz", None, ["2"]),
        (
            "imagesTr/{}.nii.gz",
            "labelsTr/{}.nii.gz",
            {"labels": {"1": "node", "2": "Cancer"}},
            ["cancer"],
        ),
        (
            "imagesTr/{}_0000.nii.gz",
            "labelsTr/{}.nii.gz",
            {"labels": {"background": 0, "GTVn": 1, "GTVp": 2}, "channel_names": {"0": "CT"}},
            ["gtv_p"],
        ),
    ],
)
def test_nifti_layouts(tmp_path, image, mask, description, rois):
    for name in ("lung_001", "lung_002", "lung_003"):
        write_nifti(tmp_path / image.format(name), IMAGE.voxels, IMAGE.grid)
        write_nifti(
            tmp_path / mask.format(name),
            NODE.voxels + 2 * TUMOUR.voxels * (name != "lung_003"),
            IMAGE.grid,
        )
    write_nifti(tmp_path / image.format("lung_004"), IMAGE.voxels, IMAGE.grid)
    if description:
        (tmp_path / "dataset.json").write_text(json.dumps(description), "utf-8-sig")
    inventory = discover(tmp_path, *rois)
    assert_tumours(inventory, "lung_001", "lung_002")
    assert len(inventory.excluded) == 2
    assert "names none of its labels" in str(discover(tmp_path).excluded)


def test_shifted_mask_is_excluded(tmp_path):
    write_nifti(tmp_path / "a.nii", IMAGE.voxels[1:], IMAGE.grid.crop(np.s_[1:, :, :]))
    write_nifti(tmp_path / "a_seg.nii", TUMOUR.voxels[:-1], IMAGE.grid.crop(np.s_[:-1, :, :]))
    assert "not on its image's grid" in discover(tmp_path).excluded[0][1]


@pytest.mark.shared
def test_public_mr_export_gives_its_publishers_masks(tmp_path):
    for archive in SHARED_DATA.glob("mr-dicom/*.zip"):
        with zipfile.ZipFile(archive) as files:
            files.extractall(tmp_path / archive.stem)
    for directory in (tmp_path, SHARED_DATA / "mr-dicom"):
        entries = discover(directory, "GTV_Mass", modality="MR").entries
        assert len(entries) == 5
        for entry in entries:
            label, reference = (
                entry.load_case().label,
                read_nifti(SHARED_DATA / f"mr-dicom/{entry.patient}_mask.nii.gz"),
            )
            np.testing.assert_array_equal(
                label.voxels,
                resample_mask(Mask(reference.voxels > 0, reference.grid), label.grid).voxels,
            )


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.floats(0, 99)), min_size=5, max_size=40),
    st.integers(2, 5),
    st.integers(0, 9),
)
def test_splits_are_seeded_even_and_hold_each_patient_once(strata, count, seed):
    patients = {f"P{number}": stratum for number, stratum in enumerate(strata)}
    folds = make_stratified_folds(patients, count, seed)
    assert sorted(patient for fold in folds for patient in fold) == sorted(patients)
    assert np.ptp([len(fold) for fold in folds]) <= 1
    assert folds == make_stratified_folds(dict(reversed(patients.items())), count, seed)
    validation_patients = select_validation_patients(patients, 0.3, seed)
    assert (
        len(set(validation_patients))
        == len(validation_patients)
        == pytest.approx(0.3 * len(patients), abs=1)
    )
