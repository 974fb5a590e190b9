"""Pydantic base model, validators and error formatting."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys, infinity and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def require_pattern(pattern: str, description: str) -> AfterValidator:
    """Return a validator that text matches `pattern`. Its error says "must be `description`"."""

    def check_pattern(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {description}")
        return text

    return AfterValidator(check_pattern)


def _expand_path(path: Path) -> Path:
    """Expand `~` and make `path` absolute. Reject what would silently become a relative path."""
    text = str(path)
    if os.name != "nt" and re.search(r"^[A-Za-z]:|\\", text):
        raise ValueError("is a Windows path, and this is no Windows. Give one of this machine's")
    if text != text.strip() or text[0] in "\"'\u201c\u2018" or "\n" in text:
        raise ValueError("has quotes or spaces around it, or a line break in it")
    if re.match(r"\$[{\w]|%\w+%", text):
        raise ValueError("starts with a variable, and only ~ is expanded")
    return path.expanduser().absolute()


ExpandedPath = Annotated[Path, AfterValidator(_expand_path)]


def format_validation_error(error: ValidationError) -> str:
    """Return each invalid key with its problem, and no value, since one may be a secret."""
    parts = []
    for detail in error.errors():
        key, message = ".".join(map(str, detail["loc"])), detail["msg"]
        if detail["type"] == "extra_forbidden":
            unknown_key = str(detail["loc"][-1])
            message = f"there is no key {unknown_key!r}"
            if unknown_key != unknown_key.lower():
                message += ", and keys are lower case"
        parts.append(": ".join(filter(None, [key, message.removeprefix("Value error, ")])))
    return "; ".join(parts)
