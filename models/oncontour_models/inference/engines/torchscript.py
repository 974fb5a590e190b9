"""TorchScript, on the CPU or on CUDA. On CUDA the voxels stay on the device.

Only this module uses `torch.jit`, which torch 2.16 has removed.
"""

import copy
import io
import warnings
import zipfile
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from oncontour_core.imaging.array_backend import NUMPY_BACKEND, Array, ArrayBackend
from oncontour_models.bundles.bundle import Bundle
from oncontour_models.inference.runtime import Runtime, RuntimeSettings, make_cuda_error


def load_runtime(bundle: Bundle, settings: RuntimeSettings) -> Runtime:
    """Load `bundle`'s TorchScript file. Raises `UnusableModel` if CUDA is unavailable."""
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise make_cuda_error("PyTorch")
    dtype = torch.float16 if settings.uses_half_precision else torch.float32
    network = read_network(bundle, settings.device).to(dtype)
    with warnings.catch_warnings(action="ignore"):
        if settings.uses_half_precision:
            convert_to_channels_last(network)
        frozen = torch.jit.freeze(network.eval())  # folds batch norm into the convolutions

    def forward(windows: Tensor) -> Tensor:
        layout = torch.channels_last_3d if settings.uses_half_precision else torch.contiguous_format
        # Its optimiser would compile kernels during the first requests, for seconds.
        with (
            torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            logits: Tensor = frozen(windows.to(dtype, memory_format=layout))
        return logits

    batch_size = settings.get_batch_size(bundle.manifest.task)
    precision = "f16" if settings.uses_half_precision else "f32"
    return create_torch_runtime(forward, torch.device(settings.device), precision, batch_size)


def read_network(bundle: Bundle, device: str = "cpu") -> torch.nn.Module:
    """Return `bundle`'s TorchScript module in float32.

    It is loaded onto `device`, since `Module.to` would not move a trace's constants.
    """
    content = io.BytesIO(bundle.read_network_file(".ts"))
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and says so
        network: torch.nn.Module = torch.jit.load(content, device)  # type: ignore[no-untyped-call]
    return network.float()


def encode_torchscript(
    network: torch.nn.Module, window: Tensor, weights: dict[str, Tensor]
) -> bytes:
    """Trace `network` on `window`, and store its parameters in the data types of `weights`."""
    traced = torch.jit.trace(copy.deepcopy(network), window, check_trace=False)  # type: ignore[no-untyped-call]
    for name, parameter in traced.named_parameters():
        parameter.data = weights[name]
    saved, stripped = io.BytesIO(), io.BytesIO()
    torch.jit.save(traced, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(stripped, "w") as target:
        for member in source.namelist():
            if not member.endswith(".debug_pkl"):  # source paths of the machine that trained it
                target.writestr(zipfile.ZipInfo(member), source.read(member), zipfile.ZIP_DEFLATED)
    return stripped.getvalue()


def convert_to_channels_last(network: torch.nn.Module) -> None:
    """Convert 2D and 3D kernels in place, which `Module.to` cannot do in one network."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for parameter in network.parameters():
        if parameter.ndim in layouts:
            parameter.data = parameter.data.contiguous(memory_format=layouts[parameter.ndim])


def create_torch_runtime(
    forward: Callable[[Tensor], Tensor], device: torch.device, precision: str, batch: int
) -> Runtime:
    """Wrap `forward` as a runtime on `device`, with a batch size of `batch`."""
    is_cpu = device.type == "cpu"

    @torch.no_grad()
    def predict(windows: Array) -> Array:
        try:
            logits = forward(torch.as_tensor(windows)).float()
        except RuntimeError as error:  # TorchScript's interpreter keeps only the error's message
            if "out of memory" not in str(error):
                raise
            raise MemoryError from error
        return logits.numpy() if is_cpu else logits

    return Runtime(
        predict, precision, batch, NUMPY_BACKEND if is_cpu else create_torch_backend(device)
    )


def create_torch_backend(device: torch.device) -> ArrayBackend:
    """Return the array backend that keeps voxels in tensors on `device`."""
    return ArrayBackend(
        torch,
        zeros=lambda shape: torch.zeros(shape, device=device),
        to_device=lambda values: torch.from_numpy(np.ascontiguousarray(values)).to(device).float(),
        to_host=lambda values: values.cpu().numpy(),
    )
