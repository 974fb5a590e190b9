import numpy as np
import pytest
import torch

from oncontour_core.imaging.geometry import AIR_HU
from oncontour_models.training.cases import CaseKind
from oncontour_models.training.lung import mimics
from oncontour_models.training.lung.synthesis import paste_lesion, synthesise_lesion
from oncontour_models.training.recipe import Augmentation
from oncontour_models.training.sampling.crop_sampler import CropSampler
from oncontour_models.training.sampling.hard_negatives import (
    find_false_positive_blocks,
    locate_false_positive,
)
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.sampling.spatial import DeviceCaseCache, draw_transform, extract_crop

CPU = torch.device("cpu")
LUNG_INDEX_ZYX = np.array([30.0, 27, 18])


def draw_crop_at(case, target, shape, seed, augmentation=Augmentation(), **options):  # noqa: B008
    random_source = RandomSource([seed], CPU)
    transform = draw_transform(case, target, shape, augmentation, random_source, **options)
    return (
        extract_crop(transform, DeviceCaseCache(CPU), random_source, fill_values=[AIR_HU]),
        transform.from_case(target),
        random_source,
    )


def test_kinds_come_from_the_data(cases):
    assert {name: case.kind for name, case in cases.items()} == {
        **dict.fromkeys(("A_1", "A_2", "B", "C"), CaseKind.SCAN),
        **{name: CaseKind(name) for name in ("normal", "slab", "close-up")},
        "plastic-0": CaseKind.PHANTOM,
    }


@pytest.mark.parametrize("seed", range(8))
def test_crops_label_stays_on_its_tumour_and_a_slab_is_mirrored(cases, seed):
    slab = cases["slab"]
    crop, _, _ = draw_crop_at(
        slab, slab.load_sample_indices("tumour").mean(axis=0), (16, 32, 32), seed, on_tumour=True
    )
    assert crop.values[crop.label > 0.9].median() == pytest.approx(35, abs=30)
    assert (crop.values > -200).flatten(1).any(dim=1).all()


def test_crop_that_is_not_warped_holds_the_cases_own_voxels(cases):
    augmentation = Augmentation(warped=0, mirrors=())
    crop, _, _ = draw_crop_at(
        cases["B"], np.array([27.0, 26, 35]), (8, 16, 24), 0, augmentation, on_tumour=True
    )
    z, y, x = crop.transform.offset.astype(int)
    stored = cases["B"].load_array("voxels")[0, z : z + 8, y : y + 16, x : x + 24].astype(float)
    assert crop.values.numpy() == pytest.approx(stored + AIR_HU, abs=0.1)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("is_pasted", [False, True])
def test_synthetic_lesion_is_dense_where_it_is_labelled_and_stays_near_the_lung(
    cases, seed, is_pasted
):
    crop, centre, random_source = draw_crop_at(cases["normal"], LUNG_INDEX_ZYX, (24, 48, 48), seed)
    before = crop.values.clone()
    if is_pasted:
        paste_lesion(
            crop,
            centre,
            DeviceCaseCache(CPU).read_box(cases["close-up"], "source_lesion"),
            random_source,
            central=False,
        )
    else:
        synthesise_lesion(crop, centre, 25, random_source, central=False)
    inside = crop.label > 0.5
    assert (crop.values - before)[inside].mean() > 200
    assert crop.lung_distance_mm[inside].max() < 22
    assert torch.nonzero(inside).double().mean(dim=0).numpy() == pytest.approx(centre, abs=4)


@pytest.mark.parametrize(
    "add",
    [
        mimics.add_effusion,
        mimics.add_dependent_opacity,
        mimics.add_infiltrate,
        mimics.add_scar,
        mimics.add_pleural_thickening,
        mimics.add_collapse,
    ],
)
def test_mimic_makes_the_lung_denser_and_stays_out_of_the_label(cases, add):
    denser = 0
    for seed in range(4):
        crop, centre, random_source = draw_crop_at(
            cases["normal"], LUNG_INDEX_ZYX, (24, 64, 80), seed
        )
        before = crop.values.clone()
        add(crop, centre, random_source)
        denser += (crop.values - before > 100).sum()
        assert (crop.values - before).abs()[crop.lung_distance_mm > 12].max() < 1
        assert not crop.label.any()
    assert denser > 40


def test_only_a_prediction_apart_from_the_label_is_a_false_positive():
    label, predicted = torch.zeros(1, 8, 32, 32), torch.zeros(1, 8, 32, 32, dtype=bool)
    label[0, 2:4, 2:4, 2:4] = 1
    predicted[0, :, :12, :12] = True
    assert (
        locate_false_positive(
            *find_false_positive_blocks(predicted, label)[0].tolist(), (8, 32, 32)
        )
        is None
    )
    predicted[0, 4:7, 25:30, 17:22] = True
    assert locate_false_positive(
        *find_false_positive_blocks(predicted, label)[0].tolist(), (8, 32, 32)
    ).tolist() == [
        5.5,
        27.5,
        19.5,
    ]


def test_sampler_draws_patch_at_hard_negative(cases, recipe):
    mix = recipe.mix.model_copy(update={"hard_negative": 1e9})
    sampler = CropSampler(list(cases.values()), recipe.model_copy(update={"mix": mix}), CPU)
    crop, centre, _ = draw_crop_at(cases["normal"], LUNG_INDEX_ZYX, (16, 32, 32), 1)
    sampler.hard_negatives.append(sampler.make_hard_negative(crop.transform, centre))
    redrawn = sampler.draw_crop((16, 32, 32), RandomSource([2], CPU))
    assert redrawn.transform.case.name == "normal"
    assert (
        np.linalg.norm(redrawn.index_zyx.movedim(0, -1).numpy() - LUNG_INDEX_ZYX, axis=-1).min()
        < 1.5
    )


def test_drawing_reads_nothing_back_from_the_device(cases, recipe):
    """A tensor on the meta device has no values to read, and does not mix with the host's."""
    meta = torch.device("meta")
    sampler = CropSampler(list(cases.values()), recipe, meta)
    crops = [sampler.draw_crop((16, 32, 32), RandomSource([seed], meta)) for seed in range(30)]
    assert sampler.build_input_batch(crops).shape == (30, 2, 16, 32, 32)
