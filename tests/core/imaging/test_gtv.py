"""The rule that chooses the GTV among a structure set's ROIs."""

import numpy as np
import pytest

from oncontour_core.imaging.geometry import Grid, Mask, compute_bounding_box
from oncontour_core.imaging.structures.gtv import AmbiguousGtvError, GtvRule, select_gtv
from oncontour_core.imaging.structures.labels import StructureSetSummary

GRID = Grid.axial((6, 12, 60), (5, -3, 2), (3, 1, 1))
PREDICTED, REDRAWN, VARIANT, SECOND, THIRD = 4, 6, 7, 25, 45
"""The first column of a block that is 8 columns wide."""
GENERATED = {"GTVp^AI": PREDICTED}


def make_block(column):
    voxels = np.zeros(GRID.shape_zyx, bool)
    voxels[1:4, 2:9, column : column + 8] = True
    return Mask(voxels, GRID).crop(compute_bounding_box(voxels))


def select_names(columns, *, typed=(), rule=None, approval="APPROVED"):
    """`columns` holds each ROI's first column; None leaves it empty."""
    summary = StructureSetSummary(
        sop_instance_uid="1",
        patient_id="P",
        names=tuple(columns),
        series_instance_uids=frozenset(),
        frame_of_reference_uids=frozenset(),
        approval=approval,
        is_generated=False,
        is_structure_set=True,
        gtv_typed_names=frozenset(typed),
    )
    masks = {name: make_block(column) for name, column in columns.items() if column is not None}
    return select_gtv(summary, rule or GtvRule(), GRID, masks.get, [make_block(PREDICTED)])


@pytest.mark.parametrize(
    "name",
    [
        *("GTVp_6000", "GTV_Lung", "IGTV", "iGTV_4D", "gtv 60Gy", "GTVp1_CT1_Lung_6000", "GTV-1"),
        *("GTV2", "GTV_T", "GTVnx", "GTVLung", "RUL-GTV", "GTV_v2", "GTVp^AI_edited", "GTV_exp"),
    ],
)
@pytest.mark.parametrize("generated_name", ["GTVp^AI", "GTVp^AI_CHECK", "GTVp_AI", "GTVp^AI (1)"])
def test_clinical_roi_is_preferred_to_generated(name, generated_name):
    assert select_names({generated_name: PREDICTED, "GTVp2^AI": THIRD, name: REDRAWN})[0] == name
    assert select_names({generated_name: PREDICTED, name: REDRAWN, "PTV": VARIANT}) == [name]


@pytest.mark.parametrize(
    "name",
    [
        *("GTVn", "GTVn1", "GTV_LN", "GTV node 4R", "GTVn^AI", "GTVsb", "zGTV", "_GTV", "GTV_old"),
        *("GTV+5", "GTV_10mm", "Lungs-GTV", "Lung_L-GTV", "PTV_6000", "CTV_Primary", "ITV"),
        *("Heart", "SpinalCord", "AI_HINT"),
    ],
)
def test_other_structure_is_never_selected_even_with_type_gtv(name):
    assert select_names(GENERATED | {name: REDRAWN}, typed=[name]) == ["GTVp^AI"]
    assert select_names({name: REDRAWN}, typed=[name]) == []


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"GTV1": REDRAWN, "GTV2": SECOND}, ["GTV1", "GTV2"]),
        ({"GTV_3": THIRD, "GTV": REDRAWN, "GTV_2": SECOND}, ["GTV", "GTV_2", "GTV_3"]),
        ({"GTVp1_6000": REDRAWN, "GTVp2_5400": SECOND}, ["GTVp1_6000", "GTVp2_5400"]),
        ({"GTV": REDRAWN, "IGTV": VARIANT, "GTV_PET": VARIANT}, ["GTV"]),
        ({"GTV": REDRAWN, "GTVp_6000": VARIANT}, ["GTVp_6000"]),
        ({"GTVp": PREDICTED, "IGTV": VARIANT, "GTV_PET": VARIANT}, ["GTVp"]),
        ({"GTV": None, "GTV_Lung": REDRAWN}, ["GTV_Lung"]),
        ({"GTV": None, "GTVp2^AI": SECOND}, ["GTVp^AI", "GTVp2^AI"]),
        ({"GTVp2": SECOND}, ["GTVp2", "GTVp^AI"]),
        ({"GTV": REDRAWN, "GTVp2^AI": SECOND}, ["GTV"]),
    ],
)
def test_best_name_is_selected_for_each_lesion(columns, expected):
    assert select_names(GENERATED | columns) == expected


@pytest.mark.parametrize(
    "columns",
    [
        {"GTV_DrA": REDRAWN, "GTV_DrB": VARIANT},
        {"GTVp_6000": REDRAWN, "GTVp_7000": VARIANT},
        {"GTV1": REDRAWN, "GTV2": VARIANT},
        {"GTV": REDRAWN, "GTV_LLL": SECOND},
        {"GTVp": PREDICTED, "GTV_Lung": REDRAWN},
        {"Tumour": REDRAWN},
        {"GTVp+n": REDRAWN},
        {"GTVp^AI_CHECK": REDRAWN},
    ],
    ids="+".join,
)
def test_ambiguous_gtv_is_refused_with_its_names(columns):
    with pytest.raises(AmbiguousGtvError) as raised:
        select_names(GENERATED | columns)
    assert all(name in str(raised.value) for name in columns)


def test_roi_type_decides_where_no_name_does():
    columns = GENERATED | {"Zielvolumen A": None, "Herd": REDRAWN, "Target": VARIANT}
    assert select_names(columns, typed=["Herd"]) == ["Herd"]
    assert select_names(columns | {"GTV": REDRAWN}, typed=["Target"]) == ["GTV"]
    assert select_names(GENERATED | {"Zielvolumen": REDRAWN}, typed=["Zielvolumen"]) == [
        "Zielvolumen"
    ]
    with pytest.raises(AmbiguousGtvError):
        select_names(columns, typed=["Herd", "Target"])


@pytest.mark.parametrize("patterns_only", [False, True])
@pytest.mark.parametrize("pattern", ["*", "GTV*", "GTVp*", "GTVp*^AI*"])
def test_pattern_cannot_prefer_generated_roi_to_clinical(pattern, patterns_only):
    rule = GtvRule((pattern,), patterns_only=patterns_only)
    assert select_names(GENERATED | {"GTV_Lung": REDRAWN}, rule=rule) == ["GTV_Lung"]
    assert select_names(GENERATED, rule=rule) == ["GTVp^AI"]
    assert select_names(GENERATED, rule=rule, approval="UNAPPROVED") == []


def test_site_patterns_resolve_ambiguity_and_add_regions():
    columns = {"GTV_DrA": REDRAWN, "GTV_DrB": VARIANT, "Satellite": SECOND}
    assert select_names(columns, rule=GtvRule(("none", "GTV_DrB"), ("sat*",))) == [
        "GTV_DrB",
        "Satellite",
    ]
    assert select_names({"GTV": REDRAWN}, rule=GtvRule(("none",))) == ["GTV"]
    assert select_names({"GTV": REDRAWN}, rule=GtvRule(("none",), patterns_only=True)) == []
