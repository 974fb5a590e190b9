"""`oncontour secrets`: generates the secrets of a Compose or Kubernetes deployment."""

import os
from pathlib import Path
from secrets import token_hex
from typing import Annotated

import typer

from oncontour.commands import console
from oncontour_core.files import replace_atomically

_FILE_MODE = 0o600
_DIRECTORY_MODE = 0o700


def secrets(
    directory: Annotated[
        Path, typer.Argument(help="Gets the subdirectories oncontour, postgres and redis.")
    ],
    postgres: Annotated[str, typer.Option(help="Its host and port.")] = "postgres:5432",
    redis: Annotated[str, typer.Option(help="Its host and port.")] = "redis:6379",
) -> None:
    """Generate an API key and passwords for PostgreSQL and Redis. Those that exist are kept."""
    from oncontour_core.config_files import read_text

    def ensure_secret(name: str, default: str) -> str:
        path = directory / name
        if not path.exists():
            path.parent.mkdir(mode=_DIRECTORY_MODE, parents=True, exist_ok=True)
            with replace_atomically(path) as file:
                os.fchmod(file.fileno(), _FILE_MODE)
                file.write(default.encode())
        path.chmod(_FILE_MODE)
        return read_text(path).strip()

    with console.exit_on_error():
        password = ensure_secret("postgres/password", token_hex(24))
        ensure_secret(
            "oncontour/database_url", f"postgresql://oncontour:{password}@{postgres}/oncontour"
        )
        password = ensure_secret("redis/auth.conf", f"requirepass {token_hex(24)}\n").split()[-1]
        ensure_secret("oncontour/broker_url", f"redis://:{password}@{redis}/0")
        ensure_secret("oncontour/http__api_keys__admin", token_hex(24))
    console.print_line(f"The API key is in {directory / 'oncontour/http__api_keys__admin'}")
