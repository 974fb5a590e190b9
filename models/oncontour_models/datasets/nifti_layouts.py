"""NIfTI images and masks: in `images` and `labels`, in the Decathlon's layouts, or in pairs."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from oncontour_core.config_files import read_text
from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.nifti import read_nifti_grid, read_nifti_labels
from oncontour_core.imaging.structures.roi import match_roi_names
from oncontour_models.bundles.manifest import InputSpec
from oncontour_models.datasets.entries import CaseInventory, NiftiEntry, NiftiLabel, check_mask_grid
from oncontour_models.datasets.selection import CaseSelection, matches_selector

_LABEL_DIRECTORIES = {"images": "labels", "imagesTr": "labelsTr", "imagesTs": "labelsTs"}
_MASK_SUFFIX = re.compile(r"(.+)[_.-](mask|label|seg|segmentation|gt)", re.IGNORECASE)
_MAX_LABEL_COUNT = 255


@dataclass(frozen=True)
class _Description:
    """From `dataset.json`."""

    labels: dict[str, list[float]] = field(default_factory=dict)
    channels: dict[int, str] = field(default_factory=dict)
    has_channel_suffix: bool = False
    """Whether the images' names end in their channel number, as in nnU-Net."""

    def matches_channel(self, selector: str | None, number: int) -> bool:
        return matches_selector(selector, [str(number), self.channels.get(number, "")])


@dataclass(frozen=True)
class _Pair:
    name: str
    image: Path
    mask: Path | None
    description: _Description = field(default_factory=_Description)
    channel: int | None = None


def get_nifti_stem(path: Path) -> str:
    """Return the file name without `.nii` or `.nii.gz`."""
    return re.sub(r"\.nii(\.gz)?$", "", path.name, flags=re.IGNORECASE)


def add_nifti_cases(
    paths: list[Path], selection: CaseSelection, inventory: CaseInventory
) -> list[Path]:
    """Add the cases among the NIfTI files `paths` to `inventory`.

    Returns the files that are part of no pair, which may be the masks of DICOM series.
    """
    pairs = list(_find_pairs({(path.parent, get_nifti_stem(path)): path for path in paths}))
    channels_by_mask = defaultdict(list)
    for pair in pairs:
        channels_by_mask[pair.mask].append(pair)
    for pair in pairs:
        if pair.channel is None or pair.description.matches_channel(selection.series, pair.channel):
            try:
                entry = _make_entry(pair, channels_by_mask[pair.mask], selection, inventory)
            except UnusableInput as error:
                inventory.excluded.append((pair.name, str(error)))
                continue
            if entry:
                inventory.entries.append(entry)
    used = {path for pair in pairs for path in (pair.image, pair.mask)}
    return [path for path in paths if path not in used]


def make_nifti_label(
    path: Path,
    selection: CaseSelection,
    inventory: CaseInventory,
    declared_labels: dict[str, list[float]],
) -> tuple[NiftiLabel, tuple[str, ...]]:
    """Match the values in the label map `path` to the structures, and return their names too.

    A value is known by its number, and by its name in `declared_labels` (from `dataset.json`).
    A structure that is declared, or given by number, is annotated even if it has no voxel.
    Raises `UnusableInput` if the first structure could be any of several values.
    """
    voxels = read_nifti_labels(path).voxels
    present = np.unique(voxels[voxels != 0]).tolist()
    if len(present) > _MAX_LABEL_COUNT:
        raise UnusableInput(
            f"{path.name} has {len(present)} different values, so it is no mask.",
            code="not_a_mask",
        )
    named = {name: values for name, values in declared_labels.items() if set(values) & set(present)}
    numbered = {f"{value:g}": [value] for value in present}
    inventory.roi_names.update((named or numbered).keys())
    known = numbered | named

    def list_values(names: Iterable[str]) -> tuple[float, ...]:
        return tuple(value for name in names for value in known[name])

    def get_values(names: list[str], patterns: tuple[str, ...]) -> tuple[float, ...] | None:
        is_declared = match_roi_names(declared_labels, patterns) or any(map(str.isdigit, patterns))
        return list_values(names) if names or is_declared else None

    additional_names, additional_values = list[str](), list[tuple[float, ...] | None]()
    for patterns in selection.additional_rois:
        names = match_roi_names(known, patterns)
        additional_names += names
        additional_values.append(get_values(names, patterns))

    claimed = set(list_values(additional_names))
    unclaimed = [name for name in known if not claimed.issuperset(known[name])]
    patterns = selection.rois or selection.default_label_names
    names = match_roi_names(unclaimed, patterns)
    if not names and (remaining := set(present) - claimed):
        is_explicit = any(declared_labels or roi.isdigit() for roi in selection.rois)
        is_declared_empty = match_roi_names(declared_labels, selection.default_label_names)
        if len(remaining) > 1 or is_explicit or is_declared_empty:
            raise UnusableInput(
                f"--roi names none of its labels: {', '.join(named or numbered)}.",
                code="roi_not_found",
            )
        names = [name for name in named or numbered if name in unclaimed]
    ignored = selection.select_ignored_names(known, names + additional_names)
    first_values = get_values(names, patterns) if present else ()
    label = NiftiLabel(path, (first_values, *additional_values), list_values(ignored))
    return label, (*names, *additional_names)


def _make_entry(
    pair: _Pair, channels: list[_Pair], selection: CaseSelection, inventory: CaseInventory
) -> NiftiEntry | None:
    """None if the image of `pair` is an additional input, and so no case of its own."""
    if pair.mask is None:
        raise UnusableInput(
            "Its mask is missing. A scan with no tumour needs an empty one.", code="no_label"
        )
    additional = [_find_channel(spec, channels) for spec in selection.additional_inputs]
    if pair.image in additional:
        return None
    images, mask_grid = (pair.image, *additional), read_nifti_grid(pair.mask)
    for image in images:
        check_mask_grid(mask_grid, read_nifti_grid(image))
    if len(pair.description.channels) > len(images) and not selection.series:
        names = ", ".join(pair.description.channels.values())
        raise UnusableInput(
            f"It has several channels ({names}). Choose with --series.", code="ambiguous_series"
        )
    label, rois = make_nifti_label(pair.mask, selection, inventory, pair.description.labels)
    return NiftiEntry(pair.name, pair.name, rois, images, label)


def _find_channel(spec: InputSpec, channels: list[_Pair]) -> Path:
    """The one channel that the input's selector matches, or else that is named as its modality."""
    selector = spec.series or spec.modality
    images = [
        pair.image
        for pair in channels
        if pair.channel is not None and pair.description.matches_channel(selector, pair.channel)
    ]
    if len(images) != 1:
        raise UnusableInput(
            f"{len(images)} of its channels match {selector!r}, and the input {spec.name} needs 1.",
            code="ambiguous_series" if images else "series_not_found",
        )
    return images[0]


def _find_pairs(by_stem: dict[tuple[Path, str], Path]) -> Iterator[_Pair]:
    """Yield each image, or each channel of one, with its mask."""
    descriptions = {
        directory: _read_description(directory.parent)
        for directory, _ in by_stem
        if directory.name in _LABEL_DIRECTORIES
    }
    for (directory, stem), path in by_stem.items():
        if description := descriptions.get(directory):
            label_directory = directory.with_name(_LABEL_DIRECTORIES[directory.name])
            name, channel = stem, None
            if (match := re.fullmatch(r"(.+)_(\d{4})", stem)) and (
                description.has_channel_suffix
                or ((label_directory, stem) not in by_stem and match[2] == "0000")
            ):
                name, channel = match[1], int(match[2])
            yield _Pair(name, path, by_stem.get((label_directory, name)), description, channel)
        elif match := _MASK_SUFFIX.fullmatch(stem):
            for image_stem in (match[1], f"{match[1]}_image", f"{match[1]}_img"):
                if (directory, image_stem) in by_stem:
                    yield _Pair(match[1], by_stem[directory, image_stem], path)


def _read_description(directory: Path) -> _Description:
    path = directory / "dataset.json"
    if not path.is_file():
        return _Description()
    try:
        content = json.loads(read_text(path))
        if "channel_names" in content:  # nnU-Net v2: names to one value, or to several
            labels = {
                name: np.ravel(values).astype(float).tolist()
                for name, values in content["labels"].items()
            }
            channels = {int(number): name for number, name in content["channel_names"].items()}
            return _Description(labels, channels, has_channel_suffix=True)
        return _Description({name: [float(value)] for value, name in content["labels"].items()})
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise UnusableInput(
            f"{path} is neither the Decathlon's nor nnU-Net's: {error!r}",
            code="invalid_dataset_json",
        ) from error
