"""Loads the settings from a TOML file, a secrets directory, the environment and options."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from oncontour_core.config_files import read_text, read_toml
from oncontour_core.errors import ConfigurationError, UnusableInput
from oncontour_core.validation import format_validation_error
from oncontour_service.settings import ServiceSettings

ENV_PREFIX = "ONCONTOUR_"

_DELIMITER = "__"
_TOP_LEVEL_KEYS = {
    field.validation_alias or name for name, field in ServiceSettings.model_fields.items()
}


class _LoadedSettings(ServiceSettings, BaseSettings):
    model_config = SettingsConfigDict(case_sensitive=True, validate_default=False)


class _FlatSource(EnvSettingsSource):
    """Nests and decodes `values`, which have keys such as `http__port`. An empty one is unset.

    pydantic-settings' own readers ignore an unknown name, and its secrets source also ignores an
    unreadable directory and a symbolic link out of it. So the values are read and checked here.
    """

    def __init__(self, values: Mapping[str, str]) -> None:
        super().__init__(_LoadedSettings, case_sensitive=False, env_nested_delimiter=_DELIMITER)
        self.env_vars = {key: value for key, value in values.items() if value}


def load_settings(config: Path | None = None, **options: Any) -> ServiceSettings:
    """Return the settings, or raise `ConfigurationError` with the key that is unknown or invalid.

    In rising precedence, the sources are the file `config` (or else `ONCONTOUR_CONFIG`), the files
    in `ONCONTOUR_SECRETS_DIR`, the other `ONCONTOUR_*` variables, and `options`.
    """
    variables = _read_variables()
    default_config, secrets_directory = (
        variables.pop(key, "") for key in ("config", "secrets_dir")
    )
    config_path = config or default_config
    try:
        file_values = read_toml(Path(config_path).expanduser()) if config_path else {}
        secrets = _read_secrets(Path(secrets_directory).expanduser()) if secrets_directory else {}
        sources = (
            InitSettingsSource(_LoadedSettings, options),
            _FlatSource(variables),
            _FlatSource(secrets),
            InitSettingsSource(_LoadedSettings, file_values),
        )
        return _LoadedSettings(_build_sources=(sources, {}))
    except ValidationError as error:
        raise ConfigurationError(
            f"The settings are wrong. {format_validation_error(error)}.", code="invalid_settings"
        ) from error
    except SettingsError as error:
        raise ConfigurationError(
            f"A list or table in a variable is not JSON: {error}.", code="invalid_json_setting"
        ) from error
    except (UnusableInput, OSError) as error:
        code = error.code if isinstance(error, UnusableInput) else "file_unreadable"
        raise ConfigurationError(f"The settings cannot be read: {error}", code=code) from error


def _is_setting(key: str) -> bool:
    """Check the top level of `key`. Validation refuses an unknown key below it."""
    return key.partition(_DELIMITER)[0] in _TOP_LEVEL_KEYS


def _read_variables() -> dict[str, str]:
    variables = {}
    for name, value in os.environ.items():
        if name.upper().startswith(ENV_PREFIX):
            key = name[len(ENV_PREFIX) :].lower()
            if not _is_setting(key) and key not in ("config", "secrets_dir"):
                raise ConfigurationError(
                    f"{name!r} is no setting. Keys nest as in {ENV_PREFIX}HTTP__PORT.",
                    code="unknown_variable",
                )
            variables[key] = value.strip()  # cmd.exe's `set` keeps trailing spaces
    return variables


def _read_secrets(directory: Path) -> dict[str, str]:
    secrets = {}
    for path in filter(Path.is_file, directory.iterdir()):
        key = path.name.lower()
        if _is_setting(key):
            secrets[key] = read_text(path).strip()
        elif not key.startswith(".") or _is_setting(key[1:]):
            raise ConfigurationError(
                f"{path} is no setting. Name each file in {ENV_PREFIX}SECRETS_DIR as its key, such "
                "as database_url or http__api_keys__admin, and move other files elsewhere.",
                code="unknown_secret_file",
            )
    return secrets
