"""Prompts as text, as JSON and as voxels."""

import json

import numpy as np
import pytest
from pydantic import ValidationError
from scipy.spatial.transform import Rotation

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Grid, Mask
from oncontour_core.imaging.prompts import (
    BoxPrompt,
    LocationPrompt,
    OutlinePrompt,
    PointPrompt,
    decode_prompts,
    encode_prompts,
    format_near,
    parse_near,
    rasterise_prompts,
)
from tests.support.errors import raises_code

STEPS_MM = Rotation.from_rotvec([0.3, -0.5, 1]).apply(np.diag([3, 1.1, 0.8])[:, ::-1])
OBLIQUE_GRID = Grid.regular((5, 20, 23), (31, -120, -407), STEPS_MM)


def make_random_slice(density):
    grid = OBLIQUE_GRID.crop(np.s_[2:3, :, :])
    return Mask(np.random.default_rng(0).random(grid.shape_zyx) < density, grid)


@pytest.mark.parametrize(
    ("near", "expected"),
    [
        (None, None),
        ((1, -2.5, 3), "1,-2.5,3"),
        (" (1, \u22122.5, 3) ", "1,-2.5,3"),
        ("4,-2,3:1,5,6", "1,-2,3:4,5,6"),
    ],
)
def test_near_is_normalised(near, expected):
    assert format_near(parse_near(near)) == expected


@pytest.mark.parametrize("near", ["", "1,2", "1,5,2,5,3,5", "1,2,nan", "1,2,1e9", (), (1, 2)])
def test_invalid_near_is_refused(near):
    with raises_code("invalid_prompt", UnusableInput):
        parse_near(near)


def test_every_kind_round_trips_through_json():
    prompts = (
        *parse_near("1,2,3.123456789"),
        PointPrompt.from_array(np.array([1, 2, 3]), include=False),
        BoxPrompt(LocationPrompt((1, 2, 3), (4, 5, 6)), include=False),
        OutlinePrompt.from_mask(make_random_slice(0.6)),
    )
    assert decode_prompts(json.loads(json.dumps(encode_prompts(prompts)))) == prompts
    assert format_near(prompts) == "1,2,3.12346"
    assert format_near(prompts[1:]) is None


def test_stored_json_format_is_stable():
    stored = [{"kind": "location", "low_mm": [1, 2, 3], "high_mm": [4, 5, 6]}]
    assert encode_prompts(parse_near("1,2,3:4,5,6")) == stored
    with pytest.raises(ValidationError):
        decode_prompts([stored[0] | {"low_mm": [1, 2]}])


@pytest.mark.parametrize("density", [0, 0.3, 0.7, 1])
def test_outline_rasterises_to_its_mask(density):
    mask = make_random_slice(density)
    inside, on_slice = np.zeros((2, *OBLIQUE_GRID.shape_zyx), bool)
    inside[2], on_slice[2] = mask.voxels[0], True
    for include, expected in (
        (True, [inside, on_slice & ~inside]),
        (False, [np.zeros_like(inside), inside]),
    ):
        actual = rasterise_prompts([OutlinePrompt.from_mask(mask, include=include)], OBLIQUE_GRID)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("include", [True, False])
def test_box_excludes_its_exterior_or_its_interior(include):
    grid = Grid.axial((11, 11, 11), (0, 0, 0), (2, 2, 2))
    interior = np.zeros(grid.shape_zyx, bool)
    interior[1:7, 3:9, 5:10] = True
    box = BoxPrompt(LocationPrompt((0, -4, -8), (8, 6, 2)), include)
    included, excluded = rasterise_prompts([box], grid)
    assert not included.any()
    np.testing.assert_array_equal(excluded, ~interior if include else interior)
