"""ONNX Runtime, on the CPU or on CUDA. On CUDA the voxels stay on the device, in CuPy."""

import os
import sys
import warnings
from typing import Any

import numpy as np

from oncontour_core.imaging.array_backend import Array, ArrayBackend
from oncontour_models.bundles.bundle import Bundle
from oncontour_models.inference.runtime import Predictor, Runtime, RuntimeSettings, make_cuda_error

# From the arena allocator, from cudaMalloc, and from cuDNN and cuBLAS.
_OUT_OF_MEMORY_MESSAGES = ("Failed to allocate memory", "out of memory", "ALLOC_FAILED")

CUDA_LIBRARIES = (
    ("cudart64_13.dll", "cublas64_13.dll", "cudnn64_9.dll")
    if sys.platform == "win32"
    else ("libcudart.so.13", "libcublas.so.13", "libcurand.so.10", "libcudnn.so.9")
)


def load_runtime(bundle: Bundle, settings: RuntimeSettings) -> Runtime:
    """Load `bundle`'s ONNX file. Raises `UnusableModel` if CUDA is requested and unavailable."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    task, model = bundle.manifest.task, bundle.read_network_file(".onnx")
    provider, options = "CPUExecutionProvider", {}
    if settings.device == "cuda":
        onnxruntime.preload_dlls()
        provider, options = "CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"}
        options["use_tf32"] = str(int(settings.uses_half_precision))
    with warnings.catch_warnings(action="ignore"):
        model = convert_to_half_precision(model) if settings.uses_half_precision else model
        session = onnxruntime.InferenceSession(model, providers=[(provider, options)])
    # The wheel offers CUDA even where that cannot load, and then quietly uses the CPU.
    if session.get_providers()[0] != provider:
        raise make_cuda_error("ONNX Runtime", CUDA_LIBRARIES)
    session.disable_fallback()
    batch_size = 1 if session.get_inputs()[0].shape[0] == 1 else settings.get_batch_size(task)
    if settings.device == "cpu":
        return Runtime(lambda windows: session.run(None, {"image": windows})[0], "f32", batch_size)
    backend = _create_cupy_backend()
    predict = _create_cuda_predictor(session, backend, class_count=task.class_count)
    return Runtime(predict, "f16" if settings.uses_half_precision else "f32", batch_size, backend)


def convert_to_half_precision(model: bytes) -> bytes:
    """Return the ONNX `model` in float16, with its input and output still in float32."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted = convert_float_to_float16(onnx.load_from_string(model), keep_io_types=True)
    return bytes(converted.SerializeToString())


def _create_cupy_backend() -> ArrayBackend:
    import cupy

    return ArrayBackend(
        cupy,
        zeros=lambda shape: cupy.zeros(shape, np.float32),
        to_device=lambda values: cupy.asarray(values).astype(np.float32, copy=False),
        to_host=cupy.asnumpy,
    )


def _create_cuda_predictor(session: Any, backend: ArrayBackend, *, class_count: int) -> Predictor:
    def predict(windows: Array) -> Array:
        logits = backend.zeros((len(windows), class_count, *windows.shape[2:]))
        binding = session.io_binding()
        binding.bind_input("image", "cuda", 0, np.float32, windows.shape, windows.data.ptr)
        binding.bind_output("logits", "cuda", 0, np.float32, logits.shape, logits.data.ptr)
        windows.device.synchronize()  # ONNX Runtime works on a stream of its own
        try:
            session.run_with_iobinding(binding)
        except Exception as error:
            if any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES):
                raise MemoryError from error
            raise
        return logits

    return predict
