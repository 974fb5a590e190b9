"""Array backends: NumPy, or a GPU library with the same operations."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any
"""Of NumPy, PyTorch or CuPy. Only what the three have in common may be used."""


@dataclass(frozen=True)
class ArrayBackend:
    """An array module `xp`, with functions that allocate arrays and move them to and from it."""

    xp: ModuleType
    zeros: Callable[[tuple[int, ...]], Array]
    to_device: Callable[[NDArray[Any]], Array]
    """`zeros` and `to_device` return float32."""
    to_host: Callable[[Array], NDArray[np.float32]]


NUMPY_BACKEND = ArrayBackend(
    np,
    zeros=lambda shape: np.zeros(shape, np.float32),
    to_device=lambda values: np.asarray(values, np.float32),
    to_host=np.asarray,
)
