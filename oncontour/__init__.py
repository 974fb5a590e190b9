"""Draws the gross tumour volume on a planning scan: `oncontour.segment(scan)`."""

from oncontour.api import segment
from oncontour_core.errors import OncontourError, UnusableInput, UnusableModel
from oncontour_core.version import VERSION as __version__

__all__ = ["OncontourError", "UnusableInput", "UnusableModel", "__version__", "segment"]
