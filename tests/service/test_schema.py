"""Schemathesis checks the API against its OpenAPI document. `API_EXAMPLES=200` runs longer."""

import os
import sys

from tests.support import scans
from tests.support.environment import ROOT, run_program
from tests.support.service import Service

KEY = "a-key-of-sixteen-or-more"
EXAMPLE_COUNT = os.environ.get("API_EXAMPLES")

CONFIG = """
hooks = "{root}/tests/support/api_bodies.py"
seed = 1
headers = {{ Authorization = "Bearer {key}" }}
generation = {{ max-examples = {examples}, database = "none" }}
phases.stateful.enabled = {stateful}

[[operations]]
exclude-method = "DELETE"
parameters = {{ "path.id" = "{job}", "path.route" = "ONCONTOUR", "path.name" = "lung-ct" }}

[[operations]]
include-path-regex = "dicomweb"
headers.Content-Type = 'multipart/related; type="application/dicom"; boundary=part'

[[operations]]  # no schema can say which scans, hints and structure sets are usable
include-method = "POST"
checks.positive_data_acceptance.enabled = false
"""


def test_responses_conform_to_the_openapi_document(tmp_path):
    client = {"headers": {"Authorization": f"Bearer {KEY}"}}
    with Service(tmp_path, http={"api_keys": {"tester": KEY}}, client=client) as service:
        job_id = service.wait_for_job(service.submit_scan(scans.make_thorax_slices()))["id"]
        options = {"examples": EXAMPLE_COUNT or 5, "stateful": str(bool(EXAMPLE_COUNT)).lower()}
        (tmp_path / "schemathesis.toml").write_text(
            CONFIG.format(root=ROOT, key=KEY, job=job_id, **options)
        )
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"]
        paths = os.pathsep.join([str(ROOT), *sys.path])
        process = run_program(
            command, "--no-color", cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}
        )
        (tmp_path / "report").write_text(process.stdout)
        assert service.get_metric('objects_total{fate="stored",source="stow-rs"}') > 0
    assert '"level": "error"' not in service.log.read_text()
