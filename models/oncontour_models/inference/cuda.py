"""Diagnosis of a CUDA device that an engine failed to use."""

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import dataclass

# What CUDA 13 requires, for which the wheels of ONNX Runtime, CuPy and PyTorch are built.
_MIN_DRIVER_CUDA_VERSION = 13000
_MIN_COMPUTE_CAPABILITY = (7, 5)
_COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, _MINOR
_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@dataclass(frozen=True)
class CudaDriver:
    """What the installed NVIDIA driver supports."""

    cuda_version: int
    """The latest that it supports, as 1000 * major + 10 * minor."""
    compute_capability: tuple[int, int] | None
    """Of device 0. None if the driver offers no device."""


def query_driver() -> CudaDriver | None:
    """Return what the NVIDIA driver reports, or None if its library cannot be loaded."""
    if (library := _load_library(_DRIVER_LIBRARY)) is None:
        return None
    version, device, major, minor = (ctypes.c_int() for _ in range(4))
    library.cuDriverGetVersion(ctypes.byref(version))
    if library.cuInit(0) or library.cuDeviceGet(ctypes.byref(device), 0):
        return CudaDriver(version.value, None)
    for value, attribute in zip((major, minor), _COMPUTE_CAPABILITY_ATTRIBUTES, strict=True):
        library.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
    return CudaDriver(version.value, (major.value, minor.value))


def list_missing_requirements(
    driver: CudaDriver | None, libraries: Sequence[str] = ()
) -> list[str]:
    """Return a cause with its remedy for each unmet requirement.

    `libraries` are the file names of the shared libraries that the engine needs.
    """
    causes = []
    if driver is None:
        causes.append(
            f"No NVIDIA driver is installed ({_DRIVER_LIBRARY} cannot be loaded). Install driver "
            "580 or later, and give a container the GPU through the NVIDIA Container Toolkit."
        )
    elif driver.cuda_version < _MIN_DRIVER_CUDA_VERSION:
        causes.append(
            f"The NVIDIA driver supports only CUDA {driver.cuda_version // 1000}."
            f"{driver.cuda_version % 1000 // 10}. Install driver 580 or later, for CUDA 13."
        )
    elif driver.compute_capability is None:
        causes.append("The NVIDIA driver finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    elif driver.compute_capability < _MIN_COMPUTE_CAPABILITY:
        major, minor = driver.compute_capability
        causes.append(
            f"The GPU has compute capability {major}.{minor}. CUDA 13 needs 7.5 (Turing) or later."
        )
    if missing := [name for name in libraries if _load_library(name) is None]:
        causes.append(
            f"These CUDA libraries cannot be loaded: {', '.join(missing)}. Install the `gpu` extra."
        )
    return causes


def _load_library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
