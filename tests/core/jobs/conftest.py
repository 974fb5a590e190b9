import pytest

from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store


@pytest.fixture
def settings(tmp_path, new_database):
    return StoreSettings(data_dir=tmp_path / "a b%?", database_url=new_database())


@pytest.fixture
def store(settings):
    with Store.open(settings) as opened:
        yield opened
