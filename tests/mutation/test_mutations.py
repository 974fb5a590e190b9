import sys
from dataclasses import replace

import pytest

from oncontour_core.imaging.dicom.pixels import read_pixels
from tests.mutation import elements, oracle, samples, trials
from tests.support import scans
from tests.support.environment import ROOT, run_program


def encode_sample(sample):
    return {str(number): elements.encode_file(file) for number, file in enumerate(sample.files)}


def test_every_valid_sample_is_read_correctly():
    outcomes = {
        trials.read_images(sample := samples.make_image_sample(*kind), encode_sample(sample))
        for kind in samples.KINDS
    }
    assert outcomes == {trials.CORRECT}


def test_oracle_detects_incorrect_results():
    sample = samples.make_image_sample(*samples.KINDS[0])
    series = scans.read_series_from_files(encode_sample(sample))
    image, files = read_pixels(series), dict(zip(encode_sample(sample), sample.files, strict=True))
    other = replace(series.identity, values=series.identity.values | {"PatientID": b"other"})
    moved = replace(image.grid, origins_mm=image.grid.origins_mm + 0.1)
    for wrong_series, wrong_image, expected_message in (
        (series, replace(image, voxels=image.voxels[:, :, ::-1]), "wrong values"),
        (series, replace(image, grid=moved), "wrong position"),
        (replace(series, identity=other), image, "wrong PatientID"),
        (replace(series, frames=series.frames[1:]), image, "uncounted"),
    ):
        with pytest.raises(AssertionError, match=expected_message):
            oracle.check_images(wrong_series, wrong_image, sample, files)


def test_mutated_exports_are_refused_or_read_correctly():
    result = run_program([sys.executable, "-m", "tests.mutation"], "--cases", 1200, cwd=ROOT)
    assert "1200 cases, 0 faults" in result.stdout
    for subject in ("slices", "multi-frame image", "zip", "structure set", "hint"):
        (line,) = [line for line in result.stdout.splitlines() if line.startswith(f"{subject}:")]
        outcomes = {part.split(maxsplit=1)[1] for part in line.partition(":")[2].split(",")}
        assert {trials.CORRECT, trials.REFUSED} <= outcomes
