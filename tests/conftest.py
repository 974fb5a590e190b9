import os
from importlib.util import find_spec

import pytest
import structlog
from hypothesis import HealthCheck, settings

from tests.support.environment import SHARED_DATA, clear_settings_environment, find_program

# Set before torch is imported: its threads busy-wait, which slows parallel tests.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# The default renderer highlights each frame's source, which takes seconds for one exception.
structlog.configure(
    processors=[structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
)

pytest_plugins = ["tests.support.backends"]


def pytest_configure():
    """Isolate the tests from the settings, models and database of a local installation."""
    clear_settings_environment()
    os.environ["ONCONTOUR_MODELS_DIR"] = os.devnull


def pytest_runtest_setup(item):
    missing = [
        program
        for marker in item.iter_markers("needs")
        for program in marker.args
        if not find_program(program)
    ]
    if item.get_closest_marker("shared") and not SHARED_DATA.is_dir():
        missing.append("the public data in ../shared/data")
    if _uses_onnx_runtime(item) and not find_spec("onnxruntime"):
        missing.append("ONNX Runtime (the gpu extra), which has no build for Python 3.15")
    if missing:
        skip_or_fail = pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip
        skip_or_fail(f"needs {', '.join(missing)}")
    if item.get_closest_marker("gpu") and not find_program("nvidia-smi"):
        pytest.skip("needs a CUDA device")


def _uses_onnx_runtime(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("engine") == "onnxruntime" or item.get_closest_marker("onnxruntime")
