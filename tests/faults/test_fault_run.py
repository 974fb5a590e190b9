import re
import sys

import pytest

from tests.support.backends import NEEDS_DISTRIBUTED_BACKENDS
from tests.support.environment import ROOT, run_program

pytestmark = pytest.mark.needs("mount namespaces", "storescp")


@pytest.mark.parametrize("mode", ["one", pytest.param("many", marks=NEEDS_DISTRIBUTED_BACKENDS)])
def test_concurrent_faults_lose_and_mix_up_no_scan(mode, tmp_path):
    options = ["--short", "--mode", mode, "--keep", tmp_path]
    result = run_program([sys.executable, "-m", "tests.faults"], *options, cwd=ROOT)
    assert re.search(r"and [1-9]\d* pairs", result.stdout)
    assert result.stdout.endswith("\n0 violations\n")
