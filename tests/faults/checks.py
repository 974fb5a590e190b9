"""Invariants of an idle service. Results are read with pydicom alone."""

import io
from collections import defaultdict

import numpy as np
import pydicom

from tests.support.service import FINISHED_STATUSES, get_roi_names

_TOLERANCE_MM = 0.5  # two patients' lesions are at least 2 mm apart


class OutcomeRecorder:
    """Records each job's outcome when it finishes, and again at the end."""

    def __init__(self, site):
        self._site = site
        self.outcomes = defaultdict(set)

    def record_outcomes(self, *, refresh=False):
        jobs = self._site.list_jobs()
        for job in jobs:
            if job["status"] in FINISHED_STATUSES and (refresh or job["id"] not in self.outcomes):
                result = self._site.get_with_retry(f"/jobs/{job['id']}/rtstruct")
                content = result.content if result.is_success else None
                self.outcomes[job["id"]].add((job["status"], job["ended_at"], content))
        return jobs


def find_violations(site, recorder, patients):
    jobs = recorder.record_outcomes(refresh=True)
    for job in jobs:
        if (count := len(recorder.outcomes[job["id"]])) != 1:
            yield f"Job {job['id']} has had {count} outcomes, and is {job['status']}."
        if (count := len(list((site.disk / "results" / job["id"]).glob("*.dcm")))) > 1:
            yield f"Job {job['id']} has {count} results on disk."
    results = {
        job["id"]: content
        for job in jobs
        for *_, content in recorder.outcomes[job["id"]]
        if content
    }
    patient_ids = {patient.id for patient in patients}
    for job in jobs:
        if job["patient_id"] not in patient_ids:
            yield f"Job {job['id']} is {job['status']}, and of nobody who was sent."

    # The destination may have been killed in the middle of a file.
    sent = {
        _get_data_set_bytes(results[job["id"]])
        for job in jobs
        if job["route"] and job["id"] in results
    }
    received = {_get_data_set_bytes(path.read_bytes()) for path in site.received.iterdir()}
    if unknown_count := sum(
        not any(result.startswith(body) for result in sent) for body in received - sent
    ):
        yield f"The destination has {unknown_count} objects that are no job's result."

    for patient in patients:
        patient_jobs = [job for job in jobs if job["patient_id"] == patient.id]
        for problem in _find_patient_violations(patient, patient_jobs, results, received):
            yield f"{patient.id}, by {patient.protocol}: {problem}."


def _find_patient_violations(patient, jobs, results, received):
    if patient.protocol == "c-store":
        current_jobs = [job for job in jobs if not job["superseded_by"]]
    else:  # a request that got no answer may have left a job too
        current_jobs = [job for job in jobs if job["id"] == patient.job_id]
    expected = "refused" if patient.abandoned else "contoured"
    if patient.abandoned and patient.protocol != "c-store":
        if jobs:
            yield "half an upload became a job"
    elif [job["status"] for job in current_jobs] != [expected]:
        yield f"its outcome is {[job['status'] for job in current_jobs]}, and not {expected}"
    elif (result := results.get(current_jobs[0]["id"])) is None:
        yield "it has no result"
    elif patient.protocol == "c-store" and _get_data_set_bytes(result) not in received:
        yield "its result was not delivered"
    elif any(response != result for response in patient.responses):
        yield "its answer is not its job's result"
    for job in jobs:
        if job["id"] in results:
            yield from _find_result_violations(
                patient, pydicom.dcmread(io.BytesIO(results[job["id"]]))
            )


def _find_result_violations(patient, result):
    keywords = ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID")
    if any(result[keyword].value != patient.slices[0][keyword].value for keyword in keywords):
        yield "a result names another patient or study"
    image_uids = {dataset.SOPInstanceUID for dataset in patient.slices}
    study = result.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    images = study.RTReferencedSeriesSequence[0].ContourImageSequence
    referenced = {image.ReferencedSOPInstanceUID for image in images}
    if not referenced <= image_uids:
        yield "a result refers to another's images"
    if get_roi_names(result) in (["AI_REFUSED"], ["AI_FAILED"]):
        return
    if referenced != image_uids:
        yield "a contour was drawn on part of the scan"
    points = [
        point
        for roi in result.ROIContourSequence
        for contour in roi.get("ContourSequence", [])
        for point in np.reshape(contour.ContourData, (-1, 3))
    ]
    centre_mm = (np.min(points, axis=0) + np.max(points, axis=0)) / 2 if points else np.inf
    if np.abs(centre_mm - patient.lesion_mm).max() > _TOLERANCE_MM:
        yield "a contour is not on its own lesion"


def _get_data_set_bytes(file):
    """The data set, after the meta information, whose length is its first element (PS3.10 7.1)."""
    return file[144 + int.from_bytes(file[140:144], "little") :]
