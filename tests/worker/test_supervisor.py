import psutil

from oncontour_worker.settings import WorkerSettings
from oncontour_worker.tasks.messages import InferenceRequest
from oncontour_worker.tasks.supervisor import InferenceCrashError, Supervisor
from tests.support.errors import raises_code


def test_hung_process_is_killed_and_restarted(tmp_path):
    supervisor = Supervisor(
        WorkerSettings(data_dir=tmp_path, worker={"timeout_seconds": 5}), ["lung-ct"]
    )
    earlier_children = psutil.Process().children()
    try:
        supervisor.ensure_running()
        (hung,) = [
            child
            for child in psutil.Process().children()
            if child not in earlier_children and "spawn_main" in str(child.cmdline())
        ]
        hung.suspend()
        with raises_code("inference_timeout", InferenceCrashError, match="5 s"):
            # More than the pipe holds, so that it hangs in the middle of a message.
            supervisor.run_inference(InferenceRequest(tmp_path, "lung-ct", None, "x" * 2**22))
        assert not hung.is_running()
        assert (
            supervisor.run_inference(
                InferenceRequest(tmp_path, "lung-ct", None, None)
            ).report.status
            == "refused"
        )
        report = supervisor.run_inference(
            InferenceRequest(tmp_path, "lung-ct", "0" * 64, None)
        ).report
        assert (report.status, "is pinned to" in report.message) == ("failed", True)
    finally:
        supervisor.stop()
