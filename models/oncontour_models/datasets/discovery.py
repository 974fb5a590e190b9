"""Finding the labelled cases in a directory, and the reason for each exclusion."""

import os
import re
from collections import Counter
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from oncontour_core.errors import UnusableInput
from oncontour_models.datasets.dicom_export import add_dicom_cases
from oncontour_models.datasets.dicom_index import index_dicom
from oncontour_models.datasets.entries import CaseEntry, CaseInventory, NiftiEntry
from oncontour_models.datasets.nifti_layouts import add_nifti_cases, get_nifti_stem
from oncontour_models.datasets.selection import CaseSelection


def discover_cases(selection: CaseSelection) -> CaseInventory:
    """Return the cases in `selection.directory`. Reads headers and labels, and no image's pixels.

    Raises `UnusableInput` if that is no directory, or its `dataset.json` is invalid.
    """
    root = selection.directory.absolute()
    if not root.is_dir():
        raise UnusableInput(f"{selection.directory} is not a directory.", code="not_a_directory")
    inventory, files = CaseInventory(), _list_files(root)
    masks = add_nifti_cases(
        [path for path in files if get_nifti_stem(path) != path.name], selection, inventory
    )
    index = index_dicom(
        [path for path in files if get_nifti_stem(path) == path.name], root, inventory
    )
    add_dicom_cases(index, masks, selection, inventory)
    if not index.series:
        inventory.excluded += [
            (path.relative_to(root).as_posix(), "It is part of no pair of image and mask.")
            for path in masks
        ]
    inventory.entries = _number_duplicates(_assign_patients(inventory.entries, selection))
    return inventory


def require_cases(inventory: CaseInventory, selection: CaseSelection) -> None:
    """Raise `UnusableInput`, with the commonest reasons, if `inventory` has no usable case."""
    if not inventory.entries:
        reasons = Counter(reason for _, reason in inventory.excluded).most_common(3)
        raise UnusableInput(
            f"{selection.directory} holds no labelled {selection.modality} scan that can be used. "
            + "".join(f"{count} left out: {reason} " for reason, count in reasons)
            + "docs/training-data.md lists the layouts that are read.",
            code="no_cases",
        )


def _list_files(root: Path) -> list[Path]:
    """Follows links, since subsets are often made of them, but into no directory twice."""
    files, seen = [], set()
    for parent, subdirectories, names in os.walk(root, followlinks=True):
        if (resolved := Path(parent).resolve()) in seen:
            subdirectories.clear()
            continue
        seen.add(resolved)
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith((".", "__MACOSX"))
        )
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return files


def _assign_patients(entries: list[CaseEntry], selection: CaseSelection) -> list[CaseEntry]:
    """A NIfTI name's patient ends at the first `_` that follows anything that tells names apart."""
    parts = [entry.name.split("_") for entry in entries if isinstance(entry, NiftiEntry)]
    common_parts = takewhile(lambda column: len(set(column)) == 1, zip(*parts, strict=False))
    common_part_count = len(list(common_parts))

    def get_patient(entry: CaseEntry) -> str:
        name = entry.patient
        if selection.patient_pattern and (
            match := re.search(selection.patient_pattern, entry.name)
        ):
            name = match[0]
        elif isinstance(entry, NiftiEntry):
            name = "_".join(name.split("_")[: common_part_count + 1])
        return selection.patient_aliases.get(name, name)

    return [replace(entry, patient=get_patient(entry)) for entry in entries]


def _number_duplicates(entries: list[CaseEntry]) -> list[CaseEntry]:
    seen: Counter[str] = Counter()
    result = []
    for entry in entries:
        seen[entry.name] += 1
        count = seen[entry.name]
        result.append(replace(entry, name=f"{entry.name} ({count})") if count > 1 else entry)
    return result
