"""Assertions on the reason codes of errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from oncontour_core.errors import OncontourError


@contextmanager
def raises_code(
    code: str, error_type: type[OncontourError] = OncontourError, *, match: str | None = None
) -> Iterator[pytest.ExceptionInfo[OncontourError]]:
    """Like `pytest.raises`, and the error must also have the reason `code`."""
    with pytest.raises(error_type, match=match) as caught:
        yield caught
    assert caught.value.code == code, f"{caught.value.code} is not {code}: {caught.value}"
