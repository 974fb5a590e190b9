"""Supervision of the inference process. A crash or a hang there costs one attempt at one job."""

import multiprocessing
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from oncontour_core.errors import OncontourError
from oncontour_worker.settings import WorkerSettings
from oncontour_worker.tasks.messages import InferenceRequest, InferenceResponse

_START_TIMEOUT_SECONDS = 300

_Child = tuple[BaseProcess, Connection]


class InferenceCrashError(OncontourError):
    """The process died or hung. It is started again for the next request."""


class Supervisor:
    """Starts the inference process, and restarts it after a crash or a timeout."""

    def __init__(self, settings: WorkerSettings, preloaded_models: list[str]) -> None:
        self._settings = settings
        self._preloaded_models = preloaded_models
        self._child: _Child | None = None

    def ensure_running(self) -> _Child:
        """Start the process if needed. Raises `UnusableModel` if a model cannot be loaded."""
        if self._child and self._child[0].is_alive():
            return self._child
        self.stop()
        context = multiprocessing.get_context("spawn")  # CUDA and threads survive no fork
        parent_pipe, child_pipe = context.Pipe()
        process = context.Process(
            target=_run_child,
            args=(child_pipe, self._settings, self._preloaded_models),
            daemon=True,
        )
        process.start()
        child_pipe.close()
        self._child = (process, parent_pipe)
        if error := self._exchange_message(self._child, None, _START_TIMEOUT_SECONDS):
            self.stop()
            raise error
        return self._child

    def run_inference(self, request: InferenceRequest) -> InferenceResponse:
        """Return the response to `request`. Raises `InferenceCrashError`."""
        timeout_seconds = self._settings.worker.timeout_seconds
        response: InferenceResponse = self._exchange_message(
            self.ensure_running(), request, timeout_seconds
        )
        return response

    def stop(self) -> None:
        """Kill the process, if there is one."""
        if self._child:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join()
            process.close()
            pipe.close()

    def _exchange_message(
        self, child: _Child, request: InferenceRequest | None, timeout_seconds: float
    ) -> Any:
        process, pipe = child
        # `poll` would bound only the wait for a message's first byte, and not the rest of it.
        timer = threading.Timer(timeout_seconds, process.kill)
        timer.daemon, started_at = True, time.monotonic()
        timer.start()
        try:
            with suppress(EOFError, OSError):
                if request:
                    pipe.send(request)
                return pipe.recv()
        finally:
            timer.cancel()
            timer.join()
        self.stop()
        if time.monotonic() - started_at >= timeout_seconds:
            raise InferenceCrashError(
                f"The inference process gave no answer within {timeout_seconds:g} s.",
                code="inference_timeout",
            )
        raise InferenceCrashError("The inference process crashed.", code="inference_crashed")


def _run_child(pipe: Connection, settings: WorkerSettings, preloaded_models: list[str]) -> None:
    # Imported here, so that only the child process loads the inference libraries.
    from oncontour_worker.tasks.inference import serve_requests

    serve_requests(pipe, settings, preloaded_models)
