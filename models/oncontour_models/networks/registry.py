"""Every network that a recipe can name, at its published size and at a compact one."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from oncontour_models.networks.attention import AttentionConfig
from oncontour_models.networks.blocks import Triple
from oncontour_models.networks.dctr import build_dctr_unet
from oncontour_models.networks.multires import build_multires_unet
from oncontour_models.networks.planar import PlanarWrapper
from oncontour_models.networks.transunet import build_trans_unet
from oncontour_models.networks.unet import STAGES, UNet, compute_total_stride


@dataclass(frozen=True)
class NetworkSpec:
    """How to build a network, and the input shapes that it accepts."""

    build: Callable[..., nn.Module]
    """Takes `channels`, `classes`, `window_zyx` and the recipe's options, all by name."""
    stride_zyx: Triple = (1, 1, 1)
    """Every input must be a multiple of this."""
    is_planar: bool = False
    requires_full_windows: bool = False
    """It takes no smaller crop."""


def get_network_spec(name: str) -> NetworkSpec:
    """Return the built-in network `name`, or the user's own at `package.module:function`.

    Raises `ValueError` if there is none.
    """
    if name in NETWORK_SPECS:
        return NETWORK_SPECS[name]
    if ":" not in name:
        raise ValueError(f"network must be module:function, or one of {', '.join(NETWORK_SPECS)}")
    try:
        return NetworkSpec(pkgutil.resolve_name(name))
    except (ImportError, AttributeError) as error:
        raise ValueError(f"network cannot be imported: {error}") from error


def _make_doubling_widths(first: int) -> tuple[int, ...]:
    return tuple(first << level for level in range(5))


def _build_monai_network(
    name: str, *, channels: int, classes: int, window_zyx: Triple, **options: Any
) -> nn.Module:
    from monai.networks import nets

    if name == "UNETR":
        options["img_size"] = window_zyx[1:]
    build = getattr(nets, name)
    return PlanarWrapper(
        build(in_channels=channels, out_channels=classes, spatial_dims=2, **options)
    )


def _make_lung_specs(*, compact: bool) -> dict[str, NetworkSpec]:
    def unet(kind: str, **options: Any) -> NetworkSpec:
        build = partial(
            UNet, stages=STAGES[kind], widths=_make_doubling_widths(8 if compact else 16), **options
        )
        return NetworkSpec(build, compute_total_stride(STAGES[kind]))

    attention = AttentionConfig(128, 2, 4, 512) if compact else AttentionConfig(512, 4, 8, 4096)
    return {
        "Unet2D": unet("2D", residual=False),
        "Unet2.5D": unet("2.5D", residual=False),
        "Unet3D": unet("3D", residual=False),
        "ResSEUnet3D": unet("3D", residual=True),
        "ResSEUnet2.5D": unet("2.5D", residual=True),
        "TransResSEUnet2.5D": unet("2.5D", residual=True, attention=attention),
    }


def _make_nasopharynx_specs(*, compact: bool) -> dict[str, NetworkSpec]:
    def planar(build: Callable[..., nn.Module], **options: Any) -> NetworkSpec:
        return NetworkSpec(partial(build, **options), (1, 16, 16), is_planar=True)

    widths = _make_doubling_widths(8 if compact else 32)
    dctr = partial(planar, build_dctr_unet, widths=widths, patches=16 if compact else 32)
    vit = AttentionConfig(128, 2, 4, 512) if compact else AttentionConfig(768, 12, 12, 3072)
    unetr = partial(
        _build_monai_network,
        "UNETR",
        hidden_size=vit.width,
        mlp_dim=vit.mlp_width,
        num_heads=vit.heads,
    )
    swin = partial(_build_monai_network, "SwinUNETR", feature_size=12 if compact else 48)
    return {
        "U-Net": dctr(dilated=False, transformer_levels=()),
        "DR-U-Net": dctr(dilated=True, transformer_levels=()),
        "RT-U-Net": dctr(dilated=False, transformer_levels=range(5)),
        "DCTR-U-Net": dctr(dilated=True, transformer_levels=range(5)),
        "MultiResUNet": planar(
            build_multires_unet, widths=_make_doubling_widths(12 if compact else 51)
        ),
        "TransUNet": planar(
            build_trans_unet,
            width=12 if compact else 64,
            depths=(1, 1, 2) if compact else (3, 4, 9),
            attention=vit,
        ),
        "UNETR": NetworkSpec(
            partial(unetr, feature_size=8 if compact else 16),
            (1, 16, 16),
            is_planar=True,
            requires_full_windows=True,
        ),
        # It stands in for Swin-Unet, whose decoder is of Swin blocks too.
        "SwinUNETR": NetworkSpec(swin, (1, 32, 32), is_planar=True),
    }


NETWORK_SPECS = {
    name + "-compact" * compact: spec
    for paper in (_make_lung_specs, _make_nasopharynx_specs)
    for compact in (False, True)
    for name, spec in paper(compact=compact).items()
}
