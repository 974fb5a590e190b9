"""OpenVINO, on the CPU."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from oncontour_core.errors import UnusableModel
from oncontour_core.imaging.array_backend import Array
from oncontour_models.bundles.bundle import Bundle
from oncontour_models.bundles.manifest import Extent
from oncontour_models.inference.runtime import Runtime, RuntimeSettings


def load_runtime(bundle: Bundle, settings: RuntimeSettings) -> Runtime:
    """Load `bundle`'s ONNX file, and start compiling it for each window shape."""
    # Importing OpenVINO sends telemetry, unless its telemetry package cannot be imported.
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core, task = openvino.Core(), bundle.manifest.task
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    precision = "bf16" if has_bf16 and settings.precision == "auto" else "f32"
    with _translate_openvino_errors(bundle):
        model = core.read_model(bundle.read_network_file(".onnx"))
    # Pinning would put the threads of several workers on the same cores.
    options = {"INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}

    def compile_request(shape: Extent) -> Any:
        with _translate_openvino_errors(bundle):
            model.reshape([1, task.input_channel_count, *shape])
            return core.compile_model(model, "CPU", options).create_infer_request()

    # In the background, while the scan is read, and in the order in which they are needed.
    compiler = ThreadPoolExecutor(1)
    requests = {
        shape: compiler.submit(compile_request, shape) for shape in task.window_shapes[::-1]
    }
    compiler.shutdown(wait=False)

    def predict(windows: Array) -> Array:
        request = requests[windows.shape[2:]].result()
        return request.infer([windows], share_inputs=True, share_outputs=True)[0]

    return Runtime(predict, precision)


@contextmanager
def _translate_openvino_errors(bundle: Bundle) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UnusableModel(
            f"OpenVINO cannot run {bundle.manifest.name} as its manifest describes it. Export the "
            f"model again. {str(error).strip().splitlines()[-1]}",
            code="network_mismatch",
        ) from error
