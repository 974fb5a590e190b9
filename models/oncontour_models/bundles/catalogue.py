"""Finding, installing and removing models by name."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from oncontour_core.errors import (
    ModalityMismatchError,
    OncontourError,
    UnusableInput,
    UnusableModel,
)
from oncontour_core.files import create_directory_atomically, write_atomically
from oncontour_models.bundles.bundle import CARD_FILE, MANIFEST_FILE, Bundle, open_bundle
from oncontour_models.bundles.manifest import NAME_PATTERN

SHIPPED_MODELS_DIRECTORY = Path(__file__).parent / "shipped"
DEFAULT_MODEL = "lung-ct"


@dataclass(frozen=True)
class ModelCatalogue:
    """The shipped and installed models, by directory name. An installed one takes precedence."""

    models_directory: Path | None = None

    def list_shipped_models(self) -> dict[str, Path]:
        """Return the directory of each shipped model, by name."""
        return _list_bundles(SHIPPED_MODELS_DIRECTORY)

    def list_model_directories(self) -> dict[str, Path]:
        """Return the directory of each available model, by name."""
        return self.list_shipped_models() | _list_bundles(self.models_directory)

    def find_bundle(self, name: str, *, sha256: str | None = None) -> Bundle:
        """Open the model `name`, which is never read as a path and so may come from a request.

        Raises `UnusableInput` if there is none, and `UnusableModel` if its hash is not `sha256`.
        """
        directories = self.list_model_directories()
        if name not in directories:
            raise UnusableInput(
                f"There is no model {name!r}. There is: {', '.join(directories)}.",
                code="model_not_found",
            )
        bundle = open_bundle(directories[name])
        if sha256 and bundle.sha256 != sha256:
            raise UnusableModel(
                f"The model {name} is pinned to {sha256}, and the installed one is "
                f"{bundle.sha256}. Install the pinned model, or commission this one and pin it.",
                code="model_hash_mismatch",
            )
        return bundle

    def resolve_bundle(self, name_or_path: str | Path) -> Bundle:
        """Open a model by name or, failing that, by directory. Not for values from a request."""
        path = Path(name_or_path)
        is_name = isinstance(name_or_path, str) and name_or_path in self.list_model_directories()
        return (
            open_bundle(path)
            if path.is_dir() and not is_name
            else self.find_bundle(str(name_or_path))
        )

    def find_model_for_modality(self, error: OncontourError) -> str | None:
        """Return the only model for the scan's modality, if `error` is a modality mismatch."""
        if not isinstance(error, ModalityMismatchError):
            return None
        matching_names = []
        for name, directory in self.list_model_directories().items():
            with suppress(UnusableModel):
                if open_bundle(directory).manifest.task.modality == error.modality:
                    matching_names.append(name)
        return matching_names[0] if len(matching_names) == 1 else None

    def install_bundle(self, bundle: Bundle, name: str | None = None) -> Bundle:
        """Copy `bundle` into `models_directory`, verifying its weights, and return the copy.

        Raises `UnusableInput` if `name` is invalid or in use, since that would change a route's
        model.
        """
        name = name or bundle.manifest.name
        if self.models_directory is None or not re.fullmatch(NAME_PATTERN, name):
            raise UnusableInput(
                "A name has up to 32 small letters, digits, and . _ or - between.",
                code="invalid_model_name",
            )
        if name in self.list_model_directories():
            raise UnusableInput(
                f"There is a model {name} already. Give --name, or remove that one.",
                code="model_exists",
            )
        with create_directory_atomically(self.models_directory / name) as staging_directory:
            for file in bundle.manifest.files:
                write_atomically(staging_directory / file, bundle.read_weights(file))
            write_atomically(staging_directory / CARD_FILE, bundle.read_card().encode())
            write_atomically(
                staging_directory / MANIFEST_FILE, (bundle.directory / MANIFEST_FILE).read_bytes()
            )
        return self.find_bundle(name)

    def remove_bundle(self, name: str) -> None:
        """Delete the installed model `name`. Raises `UnusableInput` if it is not installed."""
        if name not in (installed := _list_bundles(self.models_directory)):
            raise UnusableInput(
                f"No model {name!r} is installed. A shipped one cannot be removed.",
                code="model_not_installed",
            )
        if installed[name].is_symlink():
            installed[name].unlink()
        else:
            (installed[name] / MANIFEST_FILE).unlink()  # first, so no partial bundle is listed
            shutil.rmtree(installed[name])


def _list_bundles(directory: Path | None) -> dict[str, Path]:
    manifests = sorted(directory.glob(f"[!.]*/{MANIFEST_FILE}")) if directory else []
    return {path.parent.name: path.parent for path in manifests}
