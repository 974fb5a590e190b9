import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference

from oncontour_core.errors import UnusableModel
from oncontour_core.imaging.array_backend import NUMPY_BACKEND
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.prompts import parse_near
from oncontour_models.inference import window_planner
from oncontour_models.inference.engines.torchscript import create_torch_backend
from oncontour_models.inference.preprocessing import (
    make_model_grid,
    preprocess_scan,
    scale_to_channel,
)
from oncontour_models.inference.runtime import Runtime, RuntimeSettings
from oncontour_models.inference.sites.lung import LungAnatomy
from oncontour_models.inference.sliding_window import (
    SlidingWindowAccumulator,
    compute_window_starts,
)
from tests.support import models, scans
from tests.support.errors import raises_code

TASK = models.make_model_metadata(window_zyx=(8, 16, 12)).task
WHOLE = np.s_[:, :, :]
TORCH = create_torch_backend(torch.device("cpu"))


def make_random_image(shape):
    voxels = np.random.default_rng(0).uniform(-1000, 600, shape).astype(np.float32)
    return Image(voxels, Grid.axial(shape, (0, 0, 0), (3, 2, 2)))


def make_channels(image):
    return np.stack([scale_to_channel(image.voxels, channel) for channel in TASK.channels])


def predict_log_odds(image, runtime, mirrors=((),), task=TASK):
    accumulator = SlidingWindowAccumulator(
        [Image(runtime.backend.to_device(image.voxels), image.grid)], runtime, task
    )
    accumulator.predict_region(WHOLE, mirrors)
    return [field.voxels for field in accumulator.compute_log_odds()]


@given(st.integers(1, 200), st.integers(1, 40), st.data())
def test_windows_cover_extent_and_overlap(size, window, data):
    low = data.draw(st.integers(0, size - 1))
    high = data.draw(st.integers(low + 1, size))
    starts = compute_window_starts(slice(low, high), window, size)
    assert starts[0] <= low < high <= starts[-1] + window
    assert size < window or 0 <= starts[0] <= starts[-1] <= size - window
    assert all(0 < step <= max(1, 0.75 * window) for step in np.diff(starts))


@given(
    st.tuples(*[st.integers(1, 30)] * 3), st.integers(1, 4), st.sampled_from([NUMPY_BACKEND, TORCH])
)
def test_blending_preserves_pointwise_prediction(shape, batch, backend):
    def predict(windows):
        assert windows.shape == (batch, 2, *TASK.window_zyx)
        return windows

    image = make_random_image(shape)
    first, second = make_channels(image)
    (field,) = predict_log_odds(image, Runtime(predict, "f32", batch, backend), [(), (0, 2)])
    np.testing.assert_allclose(field, second - first, atol=1e-5)


@pytest.mark.filterwarnings("ignore:::monai")
def test_blending_agrees_with_monai_where_windows_disagree():
    """In windows of an odd depth, where both put the Gaussian's peak on the same slice."""

    def predict(windows):
        return windows * windows[0, 0, :, 0, 0].sum()

    image, task = (
        make_random_image((21, 16, 12)),
        models.make_model_metadata(window_zyx=(9, 16, 12)).task,
    )
    (actual,) = predict_log_odds(image, Runtime(predict, "f32"), task=task)
    channels = torch.from_numpy(make_channels(image))[None]
    expected = sliding_window_inference(
        channels, task.window_zyx, 1, predict, 0.25, mode="gaussian"
    )[0]
    middle = np.s_[:, 7:9, 5:7]  # MONAI puts a floor under the weights far from it
    assert actual[middle] == pytest.approx((expected[1] - expected[0]).numpy()[middle], abs=1e-4)


def test_out_of_memory_halves_batch_size_and_keeps_all_windows():
    def predict(windows):
        if len(windows) > 2:
            raise MemoryError
        return windows

    image, runtime = make_random_image((30, 30, 30)), Runtime(predict, "f32", batch_size=8)
    first, second = make_channels(image)
    np.testing.assert_allclose(predict_log_odds(image, runtime)[0], second - first, atol=1e-5)
    assert runtime.batch_size == 2


def test_non_finite_logits_raise():
    with raises_code("non_finite_logits", UnusableModel):
        predict_log_odds(
            make_random_image((4, 4, 4)), Runtime(lambda windows: windows * np.nan, "f16")
        )


def test_preprocessing_on_device_matches_host():
    scan = scans.make_coarse_thorax()
    host, device = preprocess_scan(scan, TASK), preprocess_scan(scan, TASK, TORCH)
    np.testing.assert_allclose(device.image.voxels, host.image.voxels, atol=0.01)
    assert device.anatomy.lungs.volume_cc == pytest.approx(host.anatomy.lungs.volume_cc, rel=1e-3)


@pytest.mark.parametrize("slice_count", range(8, 14))
def test_resampling_thin_slices_adds_no_padding_slice(slice_count):
    grid = Grid.axial((slice_count, 9, 9), (0, 0, 0), (0.625, 2, 2))
    assert preprocess_scan(Image(np.zeros(grid.shape_zyx), grid), TASK).image.voxels.min() == 0


@pytest.mark.parametrize("z_score", ["body", "volume", "non-zero"])
def test_z_scores_use_region_from_task(z_score):
    grid = Grid.axial((4, 300, 280), (0, 0, 0), (3, 2, 2))
    voxels, body = np.zeros(grid.shape_zyx, np.int16), np.s_[:, 40:200, 60:220]
    voxels[body] = np.random.default_rng(0).normal(900, 100, voxels[body].shape)
    task = models.make_model_metadata(modality="MR", z_score=z_score).task
    normalised = preprocess_scan(Image(voxels, grid), task).image.voxels
    region_values = normalised if z_score == "volume" else normalised[body]
    assert (region_values.mean(), region_values.std()) == pytest.approx((0, 1), abs=0.02)
    assert (abs(normalised[0, 0, 0]) < 1e-3) == (z_score == "non-zero")


def test_planar_model_grid_keeps_tilted_slices():
    task = models.make_model_metadata(window_zyx=(1, 16, 16)).task
    tilted = Grid.regular((7, 40, 30), (5, 6, 7), [(0, 1.4, -4.8), (0, -0.96, -0.28), (1, 0, 0)])
    grid = make_model_grid(tilted, task)
    assert grid.shape_zyx == (7, 20, 15)
    assert tilted.patient_to_index(grid.origins_mm)[:, 0] == pytest.approx(range(6, -1, -1))
    assert (np.diag(grid.steps_zyx_mm[:, ::-1]) > 0).all()


def count_search_windows(tumour, *, location=None, settings=RuntimeSettings(), **task):  # noqa: B008
    """Search with lung on slices 48 to 63 of one side, and assert that all of `tumour` is found."""
    grid = Grid.axial((120, 20, 140), (0, 0, 0), (3, 2, 2))
    hu, lungs = np.full(grid.shape_zyx, -1000, np.float32), np.zeros(grid.shape_zyx, bool)
    hu[tumour], lungs[48:64, :, 45:65] = 600, True
    windows = []

    def predict(batch):
        windows.append(batch)
        return np.stack([1 - batch[:, 0], batch[:, 0]], axis=1)

    model = models.make_model_metadata(window_zyx=(32, 32, 72), **task)
    accumulator = SlidingWindowAccumulator([Image(hu, grid)], Runtime(predict, "f32"), model.task)
    anatomy = LungAnatomy(Mask(np.ones_like(lungs), grid), Mask(lungs, grid))
    components = window_planner.search_for_lesions(accumulator, anatomy, settings, location)
    assert sum(component.mask.voxels.sum() for component in components) == (hu > 0).sum()
    return len(windows)


def test_windows_cover_thorax_including_airless_side():
    assert count_search_windows(np.s_[50:60, 5:10, 85:95]) == 1
    assert (
        count_search_windows(np.s_[50:60, 5:10, 85:95], settings=RuntimeSettings(windows="all"))
        == 15
    )
    assert (
        count_search_windows(np.s_[50:60, 5:10, 85:95], settings=RuntimeSettings(mirrors="all"))
        == 8
    )
    assert count_search_windows(np.s_[50:60, 5:10, 85:95], second_looks=1) == 2
    assert (
        count_search_windows(np.s_[50:60, 5:10, 85:95], second_looks=1, scout_zyx=(32, 20, 40)) == 3
    )


@pytest.mark.parametrize("tumour", [np.s_[50:110, 5:10, 50:55], np.s_[50:55, 5:10, 2:55]])
def test_lesion_extending_beyond_thorax_is_followed(tumour):
    assert 1 < count_search_windows(tumour) < 8


def test_location_prompt_takes_two_windows():
    assert (
        count_search_windows(np.s_[100:110, 5:10, 10:20], location=parse_near("-110,-5,135")[0])
        == 2
    )
