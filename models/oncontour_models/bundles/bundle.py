"""A model as a directory: its manifest, its weights and its card."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from oncontour_core.errors import UnusableModel
from oncontour_core.validation import format_validation_error
from oncontour_models.bundles.manifest import Manifest

MANIFEST_FILE = "manifest.json"
CARD_FILE = "CARD.md"


@dataclass(frozen=True)
class Bundle:
    """An opened model directory. Its weights are read on demand."""

    directory: Path
    manifest: Manifest = field(compare=False)
    sha256: str
    """Of the manifest's values, so it covers the weights and ignores how the file is laid out."""
    stage: Literal["model", "refiner"] = "model"
    """The stem of the files that `read_network_file` reads."""

    @property
    def refiner(self) -> "Bundle | None":
        """The second stage, with its own task and files, as a runtime loads it."""
        if (task := self.manifest.task.refiner_task) is None:
            return None
        manifest = self.manifest.model_copy(update={"task": task})
        return replace(self, manifest=manifest, stage="refiner")

    def read_network_file(self, suffix: Literal[".onnx", ".ts", ".safetensors"]) -> bytes:
        """Return this stage's file. Raises `UnusableModel` if it is absent or altered."""
        return self.read_weights(self.stage + suffix)

    def read_weights(self, name: str) -> bytes:
        """Return the file `name`. Raises `UnusableModel` if it is absent or its hash differs."""
        path = self.directory / name
        if name not in self.manifest.files or not path.is_file():
            raise UnusableModel(
                f"The model {self.manifest.name} has no {name}.", code="weights_missing"
            )
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.manifest.files[name]:
            raise UnusableModel(
                f"{path} does not match its manifest. Install the model again.",
                code="weights_altered",
            )
        return content

    def read_card(self) -> str:
        """Return the model card's Markdown, or a placeholder."""
        path = self.directory / CARD_FILE
        return path.read_text("utf-8-sig", "replace") if path.is_file() else "It has no card."


def open_bundle(directory: Path) -> Bundle:
    """Read the manifest in `directory`. Raises `UnusableModel` if it is unreadable or invalid."""
    path = directory / MANIFEST_FILE
    try:
        text = path.read_text(encoding="utf-8-sig")
        manifest = Manifest.model_validate_json(text, strict=True)
    except (OSError, UnicodeDecodeError) as error:
        raise UnusableModel(
            f"{path} cannot be read: {error}", code="unreadable_manifest"
        ) from error
    except ValidationError as error:
        raise UnusableModel(
            f"{path}: {format_validation_error(error)}", code="invalid_manifest"
        ) from error
    canonical_json = json.dumps(json.loads(text), sort_keys=True)
    return Bundle(directory, manifest, hashlib.sha256(canonical_json.encode()).hexdigest())
