import numpy as np
import pytest
import torch
from torch import nn

from oncontour_core.timing import StageTimer
from oncontour_models.inference.engines import load_runtime
from oncontour_models.inference.engines.torchscript import read_network
from oncontour_models.inference.runtime import RuntimeSettings
from oncontour_models.inference.segmenter import Segmenter
from oncontour_models.networks.attention import PatchAttention, ResTransBlock
from oncontour_models.networks.blocks import SqueezeExcite
from oncontour_models.networks.dctr import DctrBlock
from oncontour_models.networks.registry import NETWORK_SPECS
from oncontour_models.training.distributed import DistributedContext
from oncontour_models.training.export import export_bundle
from oncontour_models.training.recipe import load_recipe
from oncontour_models.training.sampling.crop_sampler import CropSampler
from oncontour_models.training.trainer import Trainer
from tests.support import models, scans

WINDOW, SLICE = (32, 256, 256), (1, 512, 512)
PUBLISHED = [name for name in NETWORK_SPECS if not name.endswith("-compact")]


def build_on_meta_device(name, **options):
    with torch.device("meta"):
        window = SLICE if NETWORK_SPECS[name].is_planar else WINDOW
        return NETWORK_SPECS[name].build(channels=1, classes=2, window_zyx=window, **options)


def find_modules(network, kind):
    return [module for module in network.modules() if isinstance(module, kind)]


def record_output_shapes(network, modules, window):
    shapes = []
    for module in modules:
        module.register_forward_hook(
            lambda _module, _input, output: shapes.append(output.shape[1:])
        )
    assert network(torch.empty(1, 1, *window, device="meta")).shape == (1, 2, *window)
    return shapes


def test_transresseunet_has_its_papers_structure():
    network = build_on_meta_device("TransResSEUnet2.5D")
    assert record_output_shapes(network, (*network.encoders, network.bottom), WINDOW) == [
        (16, 32, 256, 256),
        (32, 32, 128, 128),
        (64, 32, 64, 64),
        (128, 16, 32, 32),
        (256, 8, 16, 16),
    ]
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(
        30.3e6, abs=5e4
    )
    (transformer,) = find_modules(network, ResTransBlock)
    assert transformer.position.shape == (1, 512, 8, 16, 16)
    assert [(module.heads, module.mlp[1].out_features) for module in transformer.layers] == [
        (8, 4096)
    ] * 4
    assert {
        module.gate[0].in_features / module.gate[0].out_features
        for module in find_modules(network, SqueezeExcite)
    } == {4}


@pytest.mark.parametrize(
    ("name", "depths", "excitations"),
    [
        ("Unet2D", [1, 1, 1, 1], 0),
        ("Unet2.5D", [1, 1, 3, 3], 0),
        ("Unet3D", [3, 3, 3, 3], 0),
        ("ResSEUnet3D", [3, 3, 3, 3], 18),
        ("ResSEUnet2.5D", [1, 1, 3, 3], 18),
        ("TransResSEUnet2.5D", [1, 1, 3, 3], 17),
    ],
)
def test_lung_networks_differ_as_their_paper_says(name, depths, excitations):
    network = build_on_meta_device(name)
    stages = (*network.encoders, *network.decoders)
    assert [
        max(conv.kernel_size[0] for conv in find_modules(stage, nn.Conv3d)) for stage in stages
    ] == depths + depths[::-1]
    assert len(find_modules(network, SqueezeExcite)) == excitations
    assert len(find_modules(network, ResTransBlock)) == name.startswith("Trans")


def test_dctr_unet_has_its_papers_structure():
    network = build_on_meta_device("DCTR-U-Net")
    down = [(32, 512, 512), (64, 256, 256), (128, 128, 128), (256, 64, 64)]
    assert record_output_shapes(network, find_modules(network, DctrBlock), SLICE) == [
        *down,
        *[(512, 32, 32)] * 2,
        *down[::-1],
    ]
    assert {module.position.shape[2:] for module in find_modules(network, PatchAttention)} == {
        (32, 32)
    }
    last_only = build_on_meta_device("DCTR-U-Net", transformer_levels=[4], groups=8)
    assert len(find_modules(last_only, PatchAttention)) == 2
    assert (
        len(find_modules(last_only, nn.GroupNorm)),
        len(find_modules(last_only, nn.BatchNorm2d)),
    ) == (10, 0)


@pytest.mark.parametrize(
    ("name", "dilations", "transformers"),
    [
        ("U-Net", {1}, 0),
        ("DR-U-Net", {1, 2, 3}, 0),
        ("RT-U-Net", {1}, 10),
        ("DCTR-U-Net", {1, 2, 3}, 10),
    ],
)
def test_ablations_differ_as_their_paper_says(name, dilations, transformers):
    network = build_on_meta_device(name)
    assert {conv.dilation[0] for conv in find_modules(network, nn.Conv2d)} == dilations
    assert len(find_modules(network, PatchAttention)) == transformers


@pytest.mark.parametrize("name", ["MultiResUNet", "TransUNet", "UNETR"])
def test_baseline_network_takes_the_papers_slices(name):
    assert record_output_shapes(build_on_meta_device(name), [], SLICE) == []


def build_one_convolution(*, channels, classes, window_zyx, kernel):
    return nn.Conv3d(channels, classes, kernel, padding=kernel // 2)


@pytest.mark.parametrize("name", [*(f"{name}-compact" for name in PUBLISHED), "own"])
@pytest.mark.onnxruntime
def test_each_network_trains_exports_and_serves(name, cases, tmp_path):
    overrides, window = [f"network={name}"], [32, 32, 32]
    if name == "own":
        overrides = [f"network={__name__}:build_one_convolution", "network_options.kernel=3"]
    elif NETWORK_SPECS[name].is_planar:
        window = [1, 64, 64]
    overrides += [f"task.window_zyx={window}", f"schedule.crop_zyx={window}", "schedule.batch=2"]
    # With no weight decay, only a gradient changes a weight.
    overrides += ["task.scout_zyx=", "schedule.weight_decay=0"]
    recipe, cpu = (
        load_recipe("lung-ct-compact", [*models.SMALL_LUNG_OVERRIDES, *overrides]),
        torch.device("cpu"),
    )
    trainer = Trainer(
        recipe, CropSampler(list(cases.values()), recipe, cpu), DistributedContext(cpu)
    )
    before = nn.utils.parameters_to_vector(
        parameter.flatten() for parameter in trainer.ema_network.parameters()
    )
    trainer.step(0)
    after = nn.utils.parameters_to_vector(
        parameter.flatten() for parameter in trainer.ema_network.parameters()
    )
    assert (before != after).float().mean() > 0.3

    windows = np.random.default_rng(0).random((3, 2, *window), np.float32)
    bundle = export_bundle(trainer.ema_network, recipe, windows[:1], tmp_path)
    expected = trainer.ema_network(torch.from_numpy(windows)).numpy()
    for engine in ("onnxruntime", "torchscript"):
        runtime = load_runtime(bundle, RuntimeSettings(engine=engine, batch=3))
        assert runtime.batch_size == 3
        np.testing.assert_allclose(runtime.predict(windows), expected, atol=2e-3)
    if not name.startswith("Swin"):  # its trace makes a mask on the CPU, in f32
        halved = read_network(bundle).half()
        assert 'value="cpu"' not in str(halved.inlined_graph)
        with torch.no_grad(), torch.jit.optimized_execution(False):
            assert halved(torch.from_numpy(windows[:1]).half()).dtype == torch.half
    stages = []
    timer = StageTimer(lambda stage, _progress: stages.append(stage))
    Segmenter.load(bundle, RuntimeSettings()).segment_scan(scans.make_coarse_thorax(), timer=timer)
    assert stages.count("windows") > 3
