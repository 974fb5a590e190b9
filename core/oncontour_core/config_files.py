"""Reading the text and TOML files that users edit: settings, recipes and manifests."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oncontour_core.errors import UnusableInput

_CONTROL_CHARACTERS = re.compile(r"[\b\t\f\r]")
_INVISIBLE_CHARACTERS = re.compile("[\u00a0\u202f\u200b\ufeff]")


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, without a byte order mark and with `\\n` line endings.

    Raises `UnusableInput` (`file_unreadable`, `invalid_encoding`).
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        message = f"{path} cannot be read: {error.strerror}."
        raise UnusableInput(message, code="file_unreadable") from error
    except UnicodeDecodeError as error:
        raise _make_encoding_error(path, error.object[: error.start].count(b"\n") + 1) from error
    if "\0" in text:  # UTF-16 without a byte order mark decodes as UTF-8, to the wrong text
        raise _make_encoding_error(path, text.partition("\0")[0].count("\n") + 1)
    return text


def read_toml(path: Path) -> dict[str, Any]:
    """Return the values of a TOML file. No error message quotes a value, which may be a secret.

    Raises `UnusableInput` as `read_text` does, for a syntax error (`invalid_toml`), and for a
    string whose value differs from how it looks in the file (`invalid_character`).
    """
    text = read_text(path)
    try:
        values = tomllib.loads(text + "\n")  # so that an error on the last line has its number
    except tomllib.TOMLDecodeError as error:
        raise UnusableInput(f"{path} is not TOML: {error}.", code="invalid_toml") from error
    for key, value in _iterate_strings(values):
        has_escapes = value not in text
        if match := (_CONTROL_CHARACTERS if has_escapes else _INVISIBLE_CHARACTERS).search(value):
            raise UnusableInput(
                f"{path}: {key} holds the non-printing character U+{ord(match[0]):04X}. Type the "
                "value again, in single quotes if it has a backslash.",
                code="invalid_character",
            )
    return values


def _make_encoding_error(path: Path, line_number: int) -> UnusableInput:
    return UnusableInput(
        f"{path} is not UTF-8 text (line {line_number}). Save it as UTF-8.", code="invalid_encoding"
    )


def _iterate_strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the value of each string in nested tables and arrays."""
    if isinstance(value, str):
        yield key.lstrip("."), value
    elif isinstance(value, dict | list):
        for child_key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iterate_strings(child, f"{key}.{child_key}")
