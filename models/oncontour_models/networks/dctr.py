"""DCTR U-Net and its ablations (Front Oncol 2023, doi 10.3389/fonc.2023.1190075)."""

from collections.abc import Collection, Sequence

from torch import Tensor, nn

from oncontour_models.networks.attention import AttentionConfig, PatchAttention
from oncontour_models.networks.blocks import Triple, make_conv_norm_relu
from oncontour_models.networks.planar import PlanarWrapper, PooledUNet

_DILATIONS = (2, 3)
_HEAD_WIDTH = 32


class DctrBlock(nn.Module):
    """Sections 3.3, 3.3.1 and 3.3.2. Only the dilated residual module ends on the sum itself."""

    def __init__(self, width: int, *, dilated: bool, transformer: nn.Module | None) -> None:
        super().__init__()
        first, second = (
            nn.Conv2d(width, width, 3, padding=rate, dilation=rate)
            for rate in (_DILATIONS if dilated else (1, 1))
        )
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), second, transformer or nn.ReLU())
        self.last = nn.ReLU(inplace=True) if transformer else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.last(x + self.body(x))
        return result


def build_dctr_unet(
    *,
    channels: int,
    classes: int,
    window_zyx: Triple,
    widths: Sequence[int],
    dilated: bool,
    transformer_levels: Collection[int],
    patches: int,
    groups: int | None = None,
) -> nn.Module:
    """Return DCTR U-Net, or an ablation with no dilation or no `transformer_levels`.

    Levels count from 0 at full size. A Transformer sees at most `patches` along each side.
    """

    def transformer(width: int, level: int) -> nn.Module | None:
        if level not in transformer_levels:
            return None
        y, x = (size >> level for size in window_zyx[1:])
        patch = 1 << ((max(y, x) - 1) // patches).bit_length()
        tokens = max(width, _HEAD_WIDTH)
        attention = AttentionConfig(
            tokens, layers=1, heads=tokens // _HEAD_WIDTH, mlp_width=4 * tokens
        )
        return PatchAttention(width, attention, (y, x), patch)

    def module(inputs: int, width: int, level: int) -> nn.Module:
        first = make_conv_norm_relu(inputs, width, groups=groups)
        if not dilated and not transformer_levels:
            return nn.Sequential(first, make_conv_norm_relu(width, width, groups=groups))
        block = DctrBlock(width, dilated=dilated, transformer=transformer(width, level))
        return nn.Sequential(first, block)

    return PlanarWrapper(PooledUNet(channels, classes, widths, module, bottom_modules=2))
