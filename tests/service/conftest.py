import pytest

from tests.support.service import PlanningSystem


@pytest.fixture(scope="module")
def tps():
    with PlanningSystem().run_scp() as planning_system:
        yield planning_system
