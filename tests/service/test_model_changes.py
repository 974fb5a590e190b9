import zipfile
from pathlib import Path

import pytest

from oncontour_core.jobs import queries, route_models
from oncontour_core.jobs.store import Store
from oncontour_service.feedback.model_changes import (
    find_installed_model,
    list_model_changes,
    record_route_models,
)
from oncontour_service.settings import Route, ServiceSettings

STORED = Path(__file__).parents[1] / "stored" / "data-0002.zip"


def make_settings(data_directory, **route):
    route = {"called_ae_title": "ONCONTOUR", "model": "lung-ct"} | route
    return ServiceSettings(data_dir=data_directory, routes=(Route(**route),))


def start_and_list_changes(settings):
    with Store.open(settings) as store:
        record_route_models(store, settings)
        return list_model_changes(store, settings)


@pytest.fixture
def upgraded(tmp_path):
    """The data directory of release 0.3.0, whose results another model drew."""
    with zipfile.ZipFile(STORED) as archive:
        archive.extractall(tmp_path)
    with Store.open(make_settings(tmp_path)) as store, store.engine.begin() as connection:
        connection.exec_driver_sql(
            "UPDATE jobs SET model_name = 'lung-ct', "
            "report = json_replace(report, '$.model.sha256', ?)",
            ("0" * 64,),
        )
    return tmp_path


def test_first_start_acknowledges_the_installed_model(tmp_path):
    assert start_and_list_changes(make_settings(tmp_path)) == []


@pytest.mark.parametrize("title", ["ONCONTOUR", "NO_RESULT_YET"])
def test_upgrade_reports_the_change_at_every_start(upgraded, title):
    for _ in range(2):
        (change,) = start_and_list_changes(make_settings(upgraded, called_ae_title=title))
        assert (change.route, change.acknowledged.sha256) == (title, "0" * 64)


def test_worker_that_starts_before_the_gateway_finds_the_previous_model(upgraded):
    with Store.open(make_settings(upgraded)) as store:
        rows = queries.list_rows(store, queries.JobFilter())
        hashes = {row.route: route_models.get_acknowledged_sha256(store, row) for row in rows}
    assert hashes == {"ONCONTOUR": "0" * 64, None: None}


def test_pinning_the_new_model_acknowledges_it(upgraded):
    unpinned = make_settings(upgraded)
    sha256 = find_installed_model(unpinned, unpinned.routes[0]).sha256
    assert start_and_list_changes(make_settings(upgraded, model_sha256=sha256)) == []
    assert start_and_list_changes(unpinned) == []
