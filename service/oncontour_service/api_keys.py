"""The HTTP API's keys: those of `http.api_keys`, or else one generated at the first start."""

import os
import secrets
from pathlib import Path

from oncontour_core.config_files import read_text
from oncontour_core.errors import ConfigurationError, UnusableInput
from oncontour_service.settings import MIN_KEY_LENGTH, ServiceSettings

GENERATED_KEY_NAME = "local"
_OWNER_ONLY_MODE = 0o600


def get_key_path(data_directory: Path) -> Path:
    """Return the path of the file that holds the generated key."""
    return data_directory / "api-key"


def ensure_key_file(data_directory: Path) -> None:
    """Generate the key file unless it exists, and restrict it to its owner.

    Raises:
        ConfigurationError: The file cannot be written, or belongs to another user.
    """
    path = get_key_path(data_directory)
    try:
        if not path.exists():
            partial_path = path.with_suffix(".partial")
            partial_path.unlink(missing_ok=True)
            partial_path.touch(_OWNER_ONLY_MODE, exist_ok=False)  # never readable by others
            with partial_path.open("w", encoding="ascii") as file:
                file.write(f"{secrets.token_hex(24)}\n")
                file.flush()
                os.fsync(file.fileno())
            partial_path.replace(path)
        path.chmod(_OWNER_ONLY_MODE)
    except OSError as error:
        raise ConfigurationError(
            f"data_dir: cannot write {path}: {error.strerror}.", code="key_file_unwritable"
        ) from error


def read_key_file(data_directory: Path) -> str:
    """Return the generated key.

    Raises:
        ConfigurationError: The file is missing, unreadable, or holds no usable key.
    """
    path = get_key_path(data_directory)
    try:
        key = read_text(path).strip()
    except (OSError, UnusableInput) as error:
        raise ConfigurationError(
            f"The API key in {path} cannot be read. `oncontour serve` writes it at its first "
            "start, and only the service's user may read it.",
            code="key_file_unreadable",
        ) from error
    if len(key) < MIN_KEY_LENGTH:
        raise ConfigurationError(
            f"The API key in {path} has {len(key)} characters, and needs {MIN_KEY_LENGTH}. "
            "Delete the file, and the next start generates a new key.",
            code="key_too_short",
        )
    return key


def read_api_keys(settings: ServiceSettings) -> dict[str, str]:
    """Return the accepted keys by name: `http.api_keys`, or the generated key if that is empty.

    Raises:
        ConfigurationError: The generated key is needed and cannot be read.
    """
    if settings.http.api_keys:
        return {name: key.get_secret_value() for name, key in settings.http.api_keys.items()}
    return {GENERATED_KEY_NAME: read_key_file(settings.data_dir)}
