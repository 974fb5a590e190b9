"""Which received images become which job, with no server and no model."""

import copy
import io
import time
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
from pydicom import uid
from sqlalchemy import update

from oncontour_core.imaging.geometry import Grid
from oncontour_core.imaging.phantom.writing import ct_slices, encode_file
from oncontour_core.imaging.prompts import parse_near
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_core.jobs import (
    audit,
    prompts,
    queries,
    retention,
    supersession,
    tables,
    transitions,
)
from oncontour_core.jobs.principals import Principal
from oncontour_core.jobs.store import Store
from oncontour_core.report import Qa, Reason, Report, Status
from oncontour_service.intake import reruns, series_assembler
from oncontour_service.intake.instance_receiver import InstanceReceiver
from oncontour_service.intake.pending_series import Transfer
from oncontour_service.intake.series_assembler import SeriesAssembler
from oncontour_service.settings import ServiceSettings
from tests.support import scans
from tests.support.errors import raises_code
from tests.support.jobs import PRINCIPAL
from tests.support.service import make_route

IDLE_SECONDS, INCOMPLETE_SECONDS, RESEND_SECONDS = 100, 1200, 5000
HINT, OTHER_HINT = parse_near("31,-120,-407"), parse_near("32,-120,-406")
CUT_OFF = Qa(verdict="check", reasons=[Reason(code="lungs_cut_off", message="")], dropped=[])


class Node:
    """A `SeriesAssembler` on a monotonic clock that the test advances."""

    def __init__(self, store, settings):
        self.store, self.settings, self.offset_seconds = store, settings, 0
        self.enqueued_ids = []
        self.restart()

    def restart(self):
        self.offset_seconds = 0
        self.assembler = SeriesAssembler(self.store, self.settings, self.enqueued_ids.append)

    def open_transfer(self):
        started_at = time.monotonic() + self.offset_seconds
        return Transfer(self.settings.routes[0], "c-store", PRINCIPAL, started_at)

    def send(self, datasets, *, transfer_ok=True, truncated=None):
        receiver = InstanceReceiver(self.assembler, self.open_transfer())
        for dataset in datasets:
            receiver.write(encode_file(dataset))
            assert receiver.finish_instance().status == 0
        if truncated:
            receiver.write(encode_file(truncated)[:-10])
        receiver.close(transfer_ok=transfer_ok)

    def send_hint(self, datasets, hint):
        key = prompts.PromptKey("ONCONTOUR", datasets[0].PatientID, datasets[0].FrameOfReferenceUID)
        self.assembler.apply_hint(self.open_transfer(), key, hint)

    def advance(self, seconds=IDLE_SECONDS):
        """Return the jobs that are created meanwhile, oldest first."""
        known_ids = {job.id for job in self.list_jobs()}
        self.offset_seconds += seconds
        self.assembler.finalise_idle_series()
        return [job for job in self.list_jobs() if job.id not in known_ids]

    def list_jobs(self):
        return queries.list_rows(self.store, queries.JobFilter())[::-1]

    def get_job(self, job):
        return queries.build_jobs(self.store, [queries.find_row(self.store, job.id)])[0]

    def list_deliveries(self, job):
        return [delivery.status for delivery in self.get_job(job).deliveries]

    def list_audit_codes(self):
        with self.store.engine.connect() as connection:
            entries = audit.list_entries(connection, job_id=None, before=None, limit=50)
        return [(entry.action, entry.code) for entry in entries if entry.code]

    def finish(self, job, status=Status.CONTOURED, content=b"file", **fields):
        claimed = transitions.claim_job(self.store, job.id, lease_seconds=60)
        transitions.publish_result(self.store, claimed, Report(status=status, **fields), content)
        return job

    def contour(self, datasets, status=Status.CONTOURED, **fields):
        self.send(datasets)
        (job,) = self.advance(INCOMPLETE_SECONDS)
        return self.finish(job, status, **fields)

    def rerun(self, job, hint):
        return queries.find_row(
            self.store, reruns.submit_rerun(self.assembler, job.id, hint, PRINCIPAL)
        )

    def assert_images(self, job, expected):
        stored = [
            pydicom.dcmread(path) for path in self.store.get_scan_directory(job.id).glob("*.dcm")
        ]
        assert summarise_images(stored) == summarise_images(expected)


@pytest.fixture
def node(tmp_path, monkeypatch, request):
    """On SQLite, or on each database in a test that uses `new_database`."""
    is_parametrised = "new_database" in request.fixturenames
    settings = ServiceSettings(
        data_dir=tmp_path,
        database_url=request.getfixturevalue("new_database")() if is_parametrised else None,
        min_free_gib=0.01,
        routes=[make_route(port=104)],  # nothing is sent
        dicom={"quiet_seconds": IDLE_SECONDS, "resend_seconds": RESEND_SECONDS},
    )
    with Store.open(settings) as store:
        node = Node(store, settings)
        clock = SimpleNamespace(monotonic=lambda: time.monotonic() + node.offset_seconds)
        monkeypatch.setattr(series_assembler, "time", clock)
        yield node


@pytest.fixture
def slices():
    return ct_slices(scans.make_noise_image(Grid.axial((8, 6, 6), (31, -120, -407), (3, 1, 1))))


def summarise_images(datasets):
    return sorted((image.SOPInstanceUID, image.PatientID, image.PixelData) for image in datasets)


def export_again(datasets, *, new_uids=False, new_pixels=False, shift_mm=0, **tags):
    copies = scans.set_attributes(copy.deepcopy(datasets), **tags)
    for dataset in copies:
        if new_uids:
            dataset.SOPInstanceUID = uid.generate_uid()
        if new_pixels:
            dataset.PixelData = (np.frombuffer(dataset.PixelData, "<u2") + 1).tobytes()
        if shift_mm:
            x, y, z = dataset.ImagePositionPatient
            dataset.ImagePositionPatient = [x, y, round(z + shift_mm, 3)]
    return copies


@pytest.mark.parametrize("is_concurrent", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"PatientID": "B"},
        {"PatientID": "B", "new_uids": True},
        {"IssuerOfPatientID": "ELSEWHERE"},
        {"StudyInstanceUID": "1.2.3"},
        {"PatientID": "", "PatientName": ""},
    ],
)
def test_same_uid_with_other_patient_or_study_is_separate_series(
    node, slices, changes, is_concurrent
):
    other = export_again(slices, **changes)
    node.send(slices)
    jobs = [] if is_concurrent else node.advance()
    node.send(other)
    node.restart()
    jobs += node.advance()
    assert [(job.supersedes, job.rejection_code, job.revision) for job in jobs] == [
        (None, None, 1)
    ] * 2
    for job, expected in zip(jobs, (slices, other), strict=True):
        node.assert_images(job, expected)
        assert node.list_deliveries(job) == ["waiting"]


def test_patients_without_id_are_distinguished_by_name(node, slices):
    node.contour(export_again(slices, PatientID=""))
    assert node.contour(export_again(slices, PatientID="", PatientName="B")).supersedes is None


def test_corrected_patient_name_supersedes_job(node, slices):
    first = node.contour(slices)
    assert node.contour(export_again(slices, PatientName="B")).supersedes == first.id


@pytest.mark.parametrize("index", [0, 3])
def test_slice_without_patient_id_joins_its_series(node, slices, index):
    slices[index].PatientID = ""
    node.assert_images(first := node.contour(slices), slices)
    node.send(slices)
    assert (node.advance(), node.get_job(first).superseded_by) == ([], None)


def test_scan_split_between_patients_is_refused_for_both(node, slices):
    node.send(slices[:4] + export_again(slices[4:], PatientID="B"))
    assert [job.rejection_code for job in node.advance()] == ["patient_mismatch"] * 2


def test_hints_and_reruns_apply_only_to_their_patient(node, slices):
    other = export_again(slices, PatientID="B")
    first, second = node.contour(slices), node.contour(other)
    node.send_hint(slices, HINT)
    assert (
        node.rerun(second, ()).supersedes == second.id
    )  # the other's pending series is no conflict
    (hinted,) = node.advance()
    assert (hinted.supersedes, hinted.prompts) == (first.id, HINT)
    node.assert_images(hinted, slices)


def test_slice_of_other_patient_does_not_replace_missing_slice(node, slices):
    node.send(slices[:-1], truncated=slices[-1])
    node.send(export_again(slices, PatientID="B"))
    assert [(job.patient_id, job.rejection_code) for job in node.advance()] == [("B", None)]
    assert [job.rejection_code for job in node.advance(RESEND_SECONDS)] == ["transfer_interrupted"]


def test_rejected_slice_remains_missing_after_refusal(node, slices):
    node.send(slices[:-2], truncated=slices[-1])
    node.advance(RESEND_SECONDS)
    assert node.contour(slices[-2:-1]).rejection_code == "transfer_interrupted"
    assert node.contour(slices[-1:]).rejection_code is None


@pytest.mark.parametrize("has_images", [True, False])
def test_job_of_earlier_release_is_matched_by_patient(node, slices, has_images):
    first = node.contour(slices)
    with node.store.engine.begin() as connection:
        connection.execute(update(tables.jobs).values(series_key=None))
    if not has_images:
        retention.erase_images(node.store, first.id)
    assert node.contour(export_again(slices, PatientID="B")).supersedes is None
    assert node.contour(export_again(slices, new_pixels=True)).supersedes == first.id


@pytest.mark.parametrize("indices", [[0, 2, 4, 6], [0, 1, 2, 5, 6, 7], [4, 5, 6, 7], [0]])
def test_evidence_of_missing_slices_extends_timeout(node, slices, indices):
    node.send([slices[index] for index in indices])
    assert node.advance(INCOMPLETE_SECONDS - 50) == []
    node.send([dataset for index, dataset in enumerate(slices) if index not in indices])
    (job,) = node.advance()
    node.assert_images(job, slices)


def test_incomplete_series_is_finalised_after_extended_timeout(node, slices):
    node.send(slices[::2])
    assert node.advance() == []
    assert [
        node.assembler.is_incomplete(incoming)
        for incoming, *_ in node.assembler.list_pending_series()
    ] == [True]
    assert len(node.advance(INCOMPLETE_SECONDS)) == 1


@pytest.mark.parametrize("rest_follows", [False, True])
def test_result_with_cut_off_lungs_is_held_until_timeout(node, slices, rest_follows):
    job = node.contour(slices[:4], qa=CUT_OFF)
    node.restart()
    node.advance()
    assert node.list_deliveries(job) == ["waiting"]
    if rest_follows:
        node.send(slices[4:])
    node.advance(INCOMPLETE_SECONDS)
    assert node.list_deliveries(job) == ["superseded" if rest_follows else "pending"]


@pytest.mark.parametrize(
    "changes",
    [
        {"new_pixels": True},
        {"new_pixels": True, "new_uids": True},
        {"RescaleIntercept": -1000.5},
        {"shift_mm": 1.3},
        {"shift_mm": 1.3, "new_uids": True},
        {"FrameOfReferenceUID": "1.2.3"},
    ],
)
def test_partial_changed_export_is_not_merged(node, slices, changes):
    node.contour(slices)
    changed = export_again(slices, **changes)
    node.send(changed[:3])
    assert node.advance() == []
    (refused,) = node.advance(INCOMPLETE_SECONDS)
    assert refused.rejection_code == "partial_export"
    node.finish(refused, Status.REFUSED)
    complete = node.contour(changed[3:])
    assert complete.rejection_code is None
    node.assert_images(complete, changed)


@pytest.mark.parametrize("changes", [{"StationName": "PACS"}, {"new_uids": True}])
def test_resent_slices_with_same_pixels_replace_originals(node, slices, changes):
    node.contour(slices)
    resent = export_again(slices[:3], **changes)
    node.assert_images(job := node.contour(resent), resent + slices[3:])
    assert job.rejection_code is None


@pytest.mark.parametrize(
    "changes",
    [
        {"new_uids": True},
        {"new_pixels": True},
        {"new_uids": True, "new_pixels": True},
        {"new_uids": True, "shift_mm": 1.3},
    ],
)
def test_complete_new_export_replaces_earlier_export(node, slices, changes):
    first = node.contour(slices)
    node.send(exported := export_again(slices, **changes))
    (job,) = node.advance()
    assert (job.supersedes, job.rejection_code) == (first.id, None)
    node.assert_images(job, exported)


@pytest.mark.parametrize("changes", [{"new_uids": True}, {"new_pixels": True}])
def test_new_export_replaces_interrupted_export(node, slices, changes):
    node.send(slices[:3], truncated=slices[3], transfer_ok=False)
    node.send(exported := export_again(slices, **changes))
    (job,) = node.advance()
    assert job.rejection_code is None
    node.assert_images(job, exported)


def test_late_unmarked_localiser_is_not_a_new_export(node, slices):
    node.contour(slices)
    localiser = scans.make_sibling_instance(
        slices[0], ImageOrientationPatient=[1, 0, 0, 0, 0, -1], ImagePositionPatient=[0, -407, 0]
    )
    node.assert_images(job := node.contour([localiser]), [*slices, localiser])
    assert job.rejection_code is None


def test_localiser_without_pixels_does_not_fail_transfer(node, slices):
    image_type = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    job = node.contour(
        [*slices, scans.make_sibling_instance(slices[0], ImageType=image_type, PixelData=None)]
    )
    node.assert_images(job, slices)
    assert node.list_audit_codes() == [("set_aside", "not_a_slice")]


def test_multi_frame_image_with_new_uid_replaces_earlier_image(node, slices):
    node.contour([scans.make_enhanced_ct(slices)])
    exported = [scans.make_enhanced_ct(export_again(slices, new_pixels=True))]
    node.assert_images(node.contour(exported), exported)


@pytest.mark.parametrize("shift_mm", [0, 1.3])
def test_resent_acquisition_does_not_inherit_refused_images(node, slices, shift_mm):
    second = export_again(slices, new_uids=True, new_pixels=True, shift_mm=shift_mm)
    node.send(slices)
    node.assert_images(node.contour(second, Status.REFUSED), slices + second)
    node.assert_images(job := node.contour(second), second)
    assert job.rejection_code is None


@pytest.mark.parametrize("status", [Status.CONTOURED, Status.NOTHING_FOUND, Status.FAILED])
@pytest.mark.parametrize("source", ["viewer", "structure set", "structure set with images"])
def test_hinted_rerun_supersedes_contour_only_with_contour(node, slices, source, status):
    first = node.contour(slices)
    if source == "viewer":
        hinted = node.rerun(first, HINT)
    else:
        node.send_hint(slices, HINT)
        if source == "structure set with images":
            node.send(export_again(slices, StationName="TPS"))
        (hinted,) = node.advance()
    assert supersession.load_lineage(node.store, hinted).is_provisional
    with raises_code("rerun_pending", reruns.RerunConflictError):
        node.rerun(first, ())
    node.finish(hinted, status)
    current, superseded = (hinted, first) if status == Status.CONTOURED else (first, hinted)
    assert node.get_job(current).superseded_by is None
    assert node.get_job(superseded).superseded_by == current.id
    assert node.list_deliveries(current) == ["pending"]
    assert node.list_deliveries(superseded) == ["superseded"]


@pytest.mark.usefixtures("new_database")
def test_hint_with_empty_result_is_not_reapplied(node, slices):
    first = node.contour(slices)
    node.send_hint(slices, HINT)
    node.finish(*node.advance(), Status.NOTHING_FOUND)
    assert node.list_audit_codes() == [("not_used", "empty_hint_result")]
    node.send(slices)
    assert node.advance() == []
    later = node.rerun(first, ())
    assert (later.supersedes, later.revision) == (first.id, 3)


@pytest.mark.usefixtures("new_database")
def test_later_job_supersedes_provisional_job(node, slices):
    first = node.contour(slices[:6])
    provisional = node.rerun(first, HINT)
    node.send_hint(slices, OTHER_HINT)
    (second,) = node.advance()
    assert node.get_job(first).superseded_by is None
    complete = node.contour(slices[6:])
    node.finish(provisional)
    node.finish(second, Status.NOTHING_FOUND)
    assert [job.id for job in node.list_jobs() if not job.superseded_by] == [complete.id]
    assert node.get_job(first).superseded_by == complete.id


def test_hint_is_applied_after_clock_is_set_back(node, slices, monkeypatch):
    node.contour(slices)
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() - 3600)
    node.send_hint(slices, HINT)
    assert [job.prompts for job in node.advance()] == [HINT]


def test_resend_after_deletion_delivers_remaining_result(node, slices):
    first = node.contour(slices)
    retention.delete_job(node.store, node.finish(node.rerun(first, ())), "test")
    node.send(slices)
    assert node.advance() == []
    assert node.list_deliveries(first) == ["superseded", "pending"]
    retention.delete_job(node.store, first, "test")
    assert node.contour(slices).supersedes is None


@pytest.mark.usefixtures("new_database")
def test_predecessor_is_the_delivered_file(node, slices):
    content = encode_rtstruct(
        scans.read_series_from_files(slices), [Roi("GTVp^AI", None)], scans.MODEL
    )
    first = node.contour(slices, content=content)
    with node.store.engine.begin() as connection:
        connection.execute(update(tables.deliveries).values(status="delivered"))
    third = node.rerun(node.finish(node.rerun(first, ())), ())
    predecessor = supersession.load_lineage(node.store, third).revision.predecessor
    assert predecessor.sop_instance_uid == pydicom.dcmread(io.BytesIO(content)).SOPInstanceUID
    to_delete = supersession.list_superseded_deliveries(node.store, since=0)
    assert [(job.id, ae_title) for job, ae_title in to_delete] == [(first.id, "TPS")]


def test_series_and_rerun_are_enqueued_with_their_senders(node, slices):
    first = node.contour(slices)
    principal = Principal.from_api_key("physics", "::1")
    rerun_id = reruns.submit_rerun(node.assembler, first.id, HINT, principal)
    assert node.enqueued_ids == [first.id, rerun_id]
    assert [job.sender for job in node.list_jobs()] == ["TEST@127.0.0.1", "physics@::1"]
    node.assert_images(node.list_jobs()[1], slices)


def test_prompt_outside_scan_does_not_supersede_result(node, slices):
    first, outside = node.contour(slices), parse_near("0,0,900")
    with raises_code("prompt_outside_scan"):
        node.rerun(first, outside)
    node.send_hint(slices, outside)
    assert node.advance() == []
    assert node.list_audit_codes() == [("not_used", "prompt_outside_scan")]
