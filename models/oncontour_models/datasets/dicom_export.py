"""Each DICOM series with its label: a structure set, a segmentation, or a NIfTI mask near it."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from operator import attrgetter
from pathlib import Path

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.series import Series, read_series
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.geometry import Mask, compute_bounding_box
from oncontour_core.imaging.nifti import read_nifti_grid
from oncontour_core.imaging.structures.gtv import GtvRule, list_gtv_candidates, select_gtv
from oncontour_core.imaging.structures.labels import StructureSetSummary
from oncontour_core.imaging.structures.roi import (
    complete_roi_name,
    match_roi_names,
    normalise_roi_name,
)
from oncontour_models.bundles.manifest import InputSpec
from oncontour_models.datasets.dicom_index import DicomIndex, IndexedLabelFile, IndexedSeries
from oncontour_models.datasets.entries import (
    CaseInventory,
    DicomEntry,
    DicomLabel,
    NiftiLabel,
    SeriesFiles,
    read_structure_set,
)
from oncontour_models.datasets.nifti_layouts import get_nifti_stem, make_nifti_label
from oncontour_models.datasets.selection import CaseSelection, matches_selector

_MASK_WORDS = re.compile(r"roi|mask|label|seg(mentation)?|gtv|wi$")


def add_dicom_cases(
    index: DicomIndex, masks: list[Path], selection: CaseSelection, inventory: CaseInventory
) -> None:
    """Add each series of `index` to `inventory`: as a case, an input of one, or an exclusion.

    `masks` are the NIfTI files that may label a series to which no DICOM label refers.
    """
    label_files = _group_labels_by_series(index, inventory)
    rule = selection.gtv_rule
    if selection.rois:
        patterns = _complete_patterns(selection.rois, index, inventory)
        rule = GtvRule(tuple(patterns), patterns_only=True)

    def make_entry(indexed: IndexedSeries, name: str, patient: str) -> DicomEntry:
        if indexed.modality != selection.modality:
            raise UnusableInput(
                f"It is {indexed.modality}, not {selection.modality}.", code="modality_mismatch"
            )
        if not matches_selector(selection.series, indexed.selector_names):
            raise UnusableInput("--series does not name it.", code="series_not_found")
        files = label_files[indexed.uid]
        nearby_masks = [] if files else _find_nearby_masks(indexed, masks, index)
        if not files and not nearby_masks:
            raise UnusableInput(
                "No structure set, segmentation or mask refers to it.", code="no_label"
            )
        series = _read_headers(indexed)
        additional = [_find_input(spec, indexed, index) for spec in selection.additional_inputs]
        label: DicomLabel | NiftiLabel
        if files:
            label = _make_dicom_label(files, series, rule, selection)
            rois = tuple(chain.from_iterable(label.names))
        else:
            mask = _select_mask(indexed, series, nearby_masks, index)
            label, rois = make_nifti_label(mask, selection, inventory, {})
        entry = DicomEntry(name, patient, rois, (indexed.files, *additional), label)
        entry.load_masks(series)
        return entry

    exclusions, used_uids = {}, set[str]()
    for indexed in index.series.values():
        patient = indexed.patient_id or indexed.study_uid
        name = " ".join(filter(None, [patient, indexed.description]))
        try:
            entry = make_entry(indexed, name, patient)
        except UnusableInput as error:
            exclusions[indexed.uid] = name, str(error)
        else:
            inventory.entries.append(entry)
            used_uids.update(files.series_instance_uid for files in entry.inputs)
    inventory.excluded += [reason for uid, reason in exclusions.items() if uid not in used_uids]


def _find_input(spec: InputSpec, first: IndexedSeries, index: DicomIndex) -> SeriesFiles:
    """The one series for `spec` with the patient, study and frame of reference of `first`."""
    get_context = attrgetter("patient_id", "study_uid", "frame_of_reference_uid")
    matches = [
        other
        for other in index.series.values()
        if other is not first
        and get_context(other) == get_context(first)
        and other.modality == spec.modality
        and matches_selector(spec.series, other.selector_names)
    ]
    if len(matches) != 1:
        raise UnusableInput(
            f"{len(matches)} series in its study and frame of reference match the input "
            f"{spec.name} ({spec.modality}, series {spec.series or '*'}), and 1 is needed.",
            code="ambiguous_series" if matches else "series_not_found",
        )
    return matches[0].files


def _read_headers(indexed: IndexedSeries) -> Series:
    with open_sources(tuple(indexed.paths)) as sources:
        return read_series(sources, series_selector=indexed.uid)


def _group_labels_by_series(
    index: DicomIndex, inventory: CaseInventory
) -> dict[str, list[IndexedLabelFile]]:
    """By the series that a file names or, where that is absent, the only one in its frame."""
    in_frame = defaultdict(list)
    for series in index.series.values():
        in_frame[series.frame_of_reference_uid].append(series)
    result = defaultdict(list)
    for labels in index.labels.values():
        summary = labels.summary
        inventory.roi_names.update(set(summary.names))
        named = [index.series[uid] for uid in summary.series_instance_uids if uid in index.series]
        possible = named or [
            series for uid in summary.frame_of_reference_uids for series in in_frame[uid]
        ]
        if len(possible) != 1:
            reason = f"It could belong to {len(possible) or 'none'} of the series."
        elif summary.patient_id != possible[0].patient_id:
            reason = "Its Patient ID differs from its images'."
        else:
            result[possible[0].uid].append(labels)
            continue
        inventory.excluded.append((f"{summary.patient_id} {labels.member}", reason))
    return result


def _complete_patterns(
    rois: Collection[str], index: DicomIndex, inventory: CaseInventory
) -> list[str]:
    """A name that no file has may be the start of one name, which is then what was meant."""
    names = {name for file in index.labels.values() for name in file.summary.reviewed_names}
    if match_roi_names(names, rois):
        return list(rois)
    longer = {roi: name for roi in rois if (name := complete_roi_name(names, roi))}
    inventory.notes += [
        f"No ROI is named {roi}. Only {name} starts so, and is taken."
        for roi, name in longer.items()
    ]
    return [*longer.values()] or list(rois)


def _make_dicom_label(
    files: list[IndexedLabelFile], series: Series, rule: GtvRule, selection: CaseSelection
) -> DicomLabel:
    file = _select_label_file(files, rule, selection)
    structure_set = read_structure_set(file.path, file.member)

    @cache
    def load_mask(name: str) -> Mask | None:
        mask = structure_set.read_label(series, [name])
        if not mask.voxels.any():
            return None
        crop = mask.crop(compute_bounding_box(mask.voxels))
        return Mask(crop.voxels.copy(), crop.grid)  # a view would hold the whole grid in memory

    # An ROI with no contour may be an unused row of a template, so it annotates nothing.
    additional = [
        tuple(filter(load_mask, match_roi_names(file.summary.reviewed_names, patterns)))
        for patterns in selection.additional_rois
    ]
    claimed = list(chain.from_iterable(additional))
    names = select_gtv(
        file.summary, rule, series.grid, lambda name: None if name in claimed else load_mask(name)
    )
    if not names and not claimed:
        candidates = ", ".join(_list_candidates(file.summary, rule, selection))
        raise UnusableInput(
            f"{candidates} has no contour on this series, or is neither named nor typed as a GTV.",
            code="empty_roi",
        )
    if not selection.rois:  # `--ignore` may name a further lesion, such as GTV-2
        ignored_lesions = selection.select_ignored_names(names, names[:1])
        names = [name for name in names if name not in ignored_lesions]
    ignored = selection.select_ignored_names(file.summary.names, names + claimed)
    return DicomLabel(file.path, file.member, (tuple(names), *additional), ignored)


def _list_candidates(
    summary: StructureSetSummary, rule: GtvRule, selection: CaseSelection
) -> list[str]:
    """The names of the ROIs that may be part of any structure."""
    return list_gtv_candidates(summary, rule) + [
        name
        for patterns in selection.additional_rois
        for name in match_roi_names(summary.reviewed_names, patterns)
    ]


def _select_label_file(
    files: list[IndexedLabelFile], rule: GtvRule, selection: CaseSelection
) -> IndexedLabelFile:
    usable = [file for file in files if _list_candidates(file.summary, rule, selection)]
    if not usable:
        as_approved = (replace(file.summary, approval="APPROVED") for file in files)
        if any(_list_candidates(summary, rule, selection) for summary in as_approved):
            raise UnusableInput(
                "Its contour is oncontour's own and not approved, or was rejected.",
                code="roi_not_approved",
            )
        all_names = sorted({name for file in files for name in file.summary.names})
        expected = " or ".join(rule.patterns) if rule.patterns_only else "or typed as a GTV"
        raise UnusableInput(
            f"No ROI is named {expected}. There is: {', '.join(all_names)}.", code="roi_not_found"
        )
    # A file with only further structures, such as nodes, never displaces one with the first.
    usable = [file for file in usable if list_gtv_candidates(file.summary, rule)] or usable
    usable = [file for file in usable if file.summary.approval == "APPROVED"] or usable
    # Archives publish one contour in both forms, and the structure set is the original.
    usable = [file for file in usable if file.summary.is_structure_set] or usable
    if len(usable) > 1:
        members = ", ".join(file.member for file in usable)
        raise UnusableInput(
            f"{len(usable)} files have the ROI ({members}). Keep or approve one.",
            code="ambiguous_label_file",
        )
    return usable[0]


def _find_nearby_masks(indexed: IndexedSeries, masks: list[Path], index: DicomIndex) -> list[Path]:
    """Those above the series in a directory of this patient's alone, or named after the patient."""
    directory = indexed.common_directory
    above = [mask for mask in masks if directory.is_relative_to(mask.parent)]
    others = [
        other.common_directory
        for other in index.series.values()
        if above and other.patient_id != indexed.patient_id
    ]
    return [
        mask
        for mask in above
        if _normalise_mask_name(get_nifti_stem(mask)) == _normalise_mask_name(indexed.patient_id)
        or not any(other.is_relative_to(mask.parent) for other in others)
    ]


def _select_mask(
    indexed: IndexedSeries, series: Series, nearby_masks: list[Path], index: DicomIndex
) -> Path:
    """Sequences of one session often share a grid, and then only the names tell them apart."""
    keys = {
        _normalise_mask_name(indexed.description),
        _normalise_mask_name(indexed.common_directory.name),
    }
    keys.discard("")
    named = [mask for mask in nearby_masks if _normalise_mask_name(get_nifti_stem(mask)) in keys]
    if len(named) == 1:
        return named[0]
    fitting = [mask for mask in nearby_masks if read_nifti_grid(mask).has_same_voxels(series.grid)]
    if not fitting:
        raise UnusableInput("No mask near it is on its grid.", code="grid_mismatch")
    same_grid_count = 0
    for other in index.series.values():
        if other is not indexed and other.patient_id == indexed.patient_id:
            with suppress(UnusableInput):
                same_grid_count += _read_headers(other).grid.has_same_voxels(series.grid)
    if len(fitting) > 1 or same_grid_count:
        raise UnusableInput(
            "Several masks or series share its grid. Name the mask after its directory.",
            code="ambiguous_label_file",
        )
    return fitting[0]


def _normalise_mask_name(name: str) -> str:
    """`ROI-CE-T1` and `CE-T1WI` both give `cet1`."""
    return _MASK_WORDS.sub("", normalise_roi_name(name))
