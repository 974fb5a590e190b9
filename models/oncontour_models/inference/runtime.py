"""The interface between the sliding window and an inference engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from oncontour_core.errors import UnusableModel
from oncontour_core.imaging.array_backend import NUMPY_BACKEND, Array, ArrayBackend
from oncontour_core.validation import StrictModel
from oncontour_models.bundles.manifest import Task
from oncontour_models.inference.cuda import list_missing_requirements, query_driver

Predictor = Callable[[Array], Array]
"""(batch, channels, z, y, x) to float32 logits (batch, classes, z, y, x), valid until the next
call. Raises `MemoryError` where the batch is too large for the device."""

_GPU_BATCH_VOXELS = 2**22
_MAX_GPU_BATCH_SIZE = 32


class RuntimeSettings(StrictModel):
    """The settings table `runtime`."""

    engine: Literal["openvino", "onnxruntime", "torchscript"] = "openvino"
    device: Literal["cpu", "cuda"] = "cpu"
    precision: Literal["auto", "f32"] = "auto"
    batch: PositiveInt | None = None
    windows: Literal["planned", "all"] = "planned"
    mirrors: Literal["model", "all", "none"] = "model"

    @model_validator(mode="after")
    def _check_device(self) -> Self:
        if self.engine == "openvino" and self.device == "cuda":
            raise ValueError('device "cuda" needs the engine "onnxruntime" or "torchscript"')
        return self

    def get_batch_size(self, task: Task) -> int:
        """Return `batch` if set; otherwise 1 on a CPU, and a fixed number of voxels on a GPU."""
        if self.batch or self.device == "cpu":
            return self.batch or 1
        return min(max(_GPU_BATCH_VOXELS // math.prod(task.window_zyx), 1), _MAX_GPU_BATCH_SIZE)

    @property
    def uses_half_precision(self) -> bool:
        """Whether the network runs in float16."""
        return (self.device, self.precision) == ("cuda", "auto")


@dataclass
class Runtime:
    """A loaded network, and the array library in which it takes its windows."""

    predict: Predictor
    precision: str
    batch_size: int = 1
    """Halved permanently whenever the device runs out of memory."""
    backend: ArrayBackend = NUMPY_BACKEND


def make_cuda_error(library: str, shared_libraries: Sequence[str] = ()) -> UnusableModel:
    """Return the error for a `library` that cannot use CUDA, naming each missing requirement."""
    causes = list_missing_requirements(query_driver(), shared_libraries) or [
        f"The driver and the GPU are suitable, so reinstall {library} in its CUDA build."
    ]
    return UnusableModel(
        f'The device is set to "cuda", and {library} cannot use a GPU here. {" ".join(causes)} '
        'To run without a GPU, set runtime.device = "cpu".',
        code="cuda_unavailable",
    )
