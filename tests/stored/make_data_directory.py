"""Store a data directory of the current schema, with the API's responses. Never remake one.

python -m tests.stored.make_data_directory
"""

import json
import random
import shutil
import sqlite3
import tempfile
from contextlib import closing
from itertools import islice
from pathlib import Path

from tests.support import scans
from tests.support.environment import clear_settings_environment, wait_until
from tests.support.patients import MODEL, generate_patients, install_model, make_approval
from tests.support.service import PlanningSystem, Service, make_route


def send_objects(service, *objects, **options):
    syntaxes = list({dataset.file_meta.TransferSyntaxUID for dataset in objects})
    assert service.send_c_store(objects, syntaxes=syntaxes, **options) == {0}


def exercise_service(service, tps):
    """Create jobs in every state, kill the service, and return the API's last responses."""
    rated, hinted, undelivered, posted, running, interrupted = islice(
        generate_patients(random.Random(0)), 6
    )
    scans.set_attributes(rated.slices, SpecificCharacterSet="ISO_IR 192", PatientName="Größe^王")
    with tps.run_scp():
        send_objects(
            service,
            *rated.slices,
            scans.make_sibling_instance(rated.slices[0], ImageType=["", "", "LOCALIZER"]),
        )
        send_objects(service, *hinted.slices)
        tps.wait_for_rtstructs(hinted.slices)
        send_objects(service, scans.make_hint_structure_set(hinted.slices, [hinted.lesion_mm]))
        tps.wait_for_rtstructs(hinted.slices, 2)
        wait_until(lambda: service.get_metric('deliveries{status="pending"}') == 0)
    send_objects(service, make_approval(rated))
    rating_body = {"rating": "minor_edits", "comment": "Zu groß"}
    rating_path = f"/jobs/{service.wait_for_series_job(rated.slices)['id']}/rating"
    service.http.put(rating_path, json=rating_body).raise_for_status()
    send_objects(service, *undelivered.slices)
    service.wait_for_series_job(undelivered.slices)
    for slices in (posted.slices, posted.slices[:3] + posted.slices[5:]):
        service.wait_for_job(service.submit_scan(slices))

    (inference,) = service.list_inference_processes()
    inference.suspend()
    send_objects(service, *running.slices, make_approval(running))
    wait_until(lambda: service.get_metric('jobs{status="running"}'))
    service.submit_scan(posted.slices)
    send_objects(service, *interrupted.slices[:5], abort=True)
    responses = {path: service.http.get(path).json() for path in ("/jobs", "/audit?limit=500")}
    service.gateway.kill()
    inference.kill()
    return responses


def main():
    clear_settings_environment()
    with tempfile.TemporaryDirectory() as name:
        directory, tps = Path(name), PlanningSystem()
        install_model(directory / "data" / "models")
        settings = {
            "routes": [make_route(port=tps.port, model=MODEL)],
            "worker": {"lease_seconds": 3},  # stored with the running job, so tests wait for it
            "feedback": {"keep_cases": True},
        }
        with Service(directory, default_model=MODEL, **settings) as service:
            responses = exercise_service(service, tps)
        with closing(sqlite3.connect(service.data_directory / "database" / "jobs.db")) as database:
            database.executescript("UPDATE workers SET host = 'host'; VACUUM")
            (revision,) = database.execute("SELECT version_num FROM alembic_version").fetchone()
        (service.data_directory / "answers.json").write_text(json.dumps(responses, indent=1))
        target = Path(__file__).with_name(f"data-{revision}")
        assert not target.with_suffix(".zip").exists()
        shutil.make_archive(target, "zip", service.data_directory)


if __name__ == "__main__":
    main()
