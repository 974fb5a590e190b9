"""One case: a sample, a mutation of it, and the oracle's check of the result."""

import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pydicom import uid

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.pixels import has_lossy_compression, read_pixels
from oncontour_core.imaging.dicom.series import read_series
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.structures.labels import read_label, read_structure_set_summary
from oncontour_core.imaging.structures.reading import find_exported_hint, read_contours
from oncontour_worker.pipeline.measurements import describe_scan
from tests.mutation import damage, elements, oracle, samples
from tests.support import scans

CORRECT, REFUSED = "right", "refused"
END_SLICE_IGNORED, PIXELS_DAMAGED = "right but for an end slice set aside", "with damaged pixels"


@dataclass(frozen=True)
class MutationCase:
    subject: str
    description: str
    run: Callable[[], str | None]

    def get_outcome(self):
        try:
            return self.run() or CORRECT
        except UnusableInput as error:
            oracle.check_refusal(str(error))
            return REFUSED


def draw_case(rng, scratch_directory):
    (draw,) = rng.choices(
        [
            _draw_images_case,
            _draw_zip_case,
            _draw_structure_set_case,
            _draw_hint_case,
            _draw_segmentation_case,
        ],
        [60, 15, 12, 10, 3],
    )
    return draw(rng, scratch_directory)


def read_images(sample, contents):
    series = scans.read_series_from_files(contents)
    return _check_series(series, sample, contents)


def _check_series(series, sample, contents):
    series.identity.check_complete()
    image = read_pixels(series)
    describe_scan(series).model_dump_json(), has_lossy_compression(series)
    damaged = {name: elements.parse_file(content) for name, content in contents.items()}
    if oracle.check_images(series, image, sample, damaged):
        return PIXELS_DAMAGED
    return END_SLICE_IGNORED if len(series.frames) < len(sample.stored_values) else CORRECT


def _mutate_files(rng, files):
    """The same change to one file or to all."""
    lengths = {"undefined_lengths": rng.random() < 0.5}
    contents = [elements.encode_file(file, **lengths) for file in files]
    selected = range(len(files)) if rng.random() < 0.4 else [rng.randrange(len(files))]
    (draw_mutation,) = rng.choices(
        [damage.corrupt_bytes, damage.truncate_file, damage.edit_attribute], [5, 1, 4]
    )
    if draw_mutation is damage.edit_attribute:
        mutate, description = draw_mutation(rng, files[selected[0]])
        for number in selected:
            contents[number] = elements.encode_file(mutate(files[number]), **lengths)
    else:
        mutate, description = draw_mutation(rng, len(contents[selected[0]]))
        for number in selected:
            contents[number] = mutate(contents[number])
    return contents, f"files {list(selected)}, {description}"


def _draw_images_case(rng, _scratch_directory):
    form, syntax = rng.choice(samples.KINDS)
    sample, suffix = samples.make_image_sample(form, syntax), rng.choice(["", ".dcm"])
    contents, description = _mutate_files(rng, sample.files)
    named = {f"{number}{suffix}": content for number, content in enumerate(contents)}
    subject = "multi-frame image" if len(contents) == 1 else "slices"
    return MutationCase(
        subject, f"{form}, {syntax.name}, {description}", lambda: read_images(sample, named)
    )


def _draw_zip_case(rng, scratch_directory):
    """A zip has checksums, so only the original files' values are correct."""
    sample = samples.make_image_sample("CT", uid.ExplicitVRLittleEndian)
    original = samples.make_label_sample("structure set", uid.ImplicitVRLittleEndian)
    method, nested = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]), rng.random() < 0.3
    members = [*((f"CT/{n}", file) for n, file in enumerate(samples.make_referenced_series()))]
    members.insert(rng.choice([0, 5]), ("RS", elements.encode_file(original)))
    content, prefix = _encode_zip(members, method), "in.zip/" * nested
    corrupt_inner = rng.random() < 0.5
    if nested and not corrupt_inner:
        content = _encode_zip([("in.zip", content)], method)
    start = content.rindex(b"PK\3\4") if rng.random() < 0.2 else 0
    start = content.index(b"PK\1\2", start) if rng.random() < 0.6 else start
    (draw_mutation,) = rng.choices([damage.corrupt_bytes, damage.truncate_file], [9, 1])
    mutate, description = draw_mutation(rng, len(content) - start)
    content = content[:start] + mutate(content[start:])
    if nested and corrupt_inner:
        content = _encode_zip([("in.zip", content)], method)

    def run():
        (scratch_directory / "scan.zip").write_bytes(content)
        with open_sources(scratch_directory / "scan.zip") as sources:
            series = read_series(sources)
            oracle.check_hint(find_exported_hint(series), original, original)
            del series.ignored_file_counts["RT Structure Set"]
            files = {
                f"{prefix}CT/{n}": file for n, file in enumerate(samples.make_referenced_series())
            }
            return _check_series(series, sample, files)

    return MutationCase(
        "zip", f"method {method}, nested {nested}, from byte {start}, {description}", run
    )


def _encode_zip(members, method):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members:
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return content.getvalue()


def _mutate_labels(rng, form, syntaxes=uid.UncompressedTransferSyntaxes):
    syntax = rng.choice(syntaxes)
    original = samples.make_label_sample(form, syntax)
    (content,), description = _mutate_files(rng, [original])
    return original, content, f"{syntax.name}, {description}"


def _draw_structure_set_case(rng, _scratch_directory):
    original, content, description = _mutate_labels(rng, "structure set")

    def run():
        regions, contents = read_contours(content), read_structure_set_summary(content)
        oracle.check_regions(regions, contents, original, elements.parse_file(content))
        read_label(content, scans.read_series_from_files(samples.make_referenced_series()), ["GTV"])

    return MutationCase("structure set", description, run)


def _draw_hint_case(rng, _scratch_directory):
    original, content, description = _mutate_labels(rng, "structure set")

    def run():
        series = scans.read_series_from_files([*samples.make_referenced_series(), content])
        hint = find_exported_hint(series)
        if not series.structure_sets or (not hint and b"AI_HINT" not in _inflate(content)):
            return "set aside as holding no hint"
        oracle.check_hint(hint, original, elements.parse_file(content))
        return CORRECT

    return MutationCase("hint", description, run)


def _inflate(content):
    file = elements.parse_file(content)
    return elements.encode_file(file) if file.syntax == elements.DEFLATED else content


def _draw_segmentation_case(rng, _scratch_directory):
    """Only a file that was cut short has a right answer here. The others must not crash."""
    _, content, description = _mutate_labels(rng, "segmentation", [uid.ExplicitVRLittleEndian])

    def run():
        read_structure_set_summary(content)
        mask = read_label(
            content, scans.read_series_from_files(samples.make_referenced_series()), ["GTV"]
        )
        assert "cut at" not in description, "a truncated file was accepted"
        return CORRECT if np.count_nonzero(mask.voxels) == 107 else "changed"

    return MutationCase("segmentation", description, run)
