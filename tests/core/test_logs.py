import json
import sys

from tests.support.environment import run_program

CRASH = """
import threading
from oncontour_core.logs import configure_logs
configure_logs()
threading.Thread(target=int, args=["Secret^Name"]).start()
"""


def test_thread_crash_is_logged_without_exception_message():
    log = run_program([sys.executable, "-c", CRASH]).stderr
    assert (json.loads(log)["error"], "Secret" in log) == ("ValueError", False)
