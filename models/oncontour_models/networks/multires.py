"""MultiResUNet (Ibtehaz and Rahman 2020), one of the networks that DCTR U-Net is compared with."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from oncontour_models.networks.blocks import Triple, make_conv_norm_relu
from oncontour_models.networks.planar import PlanarWrapper, PooledUNet


class _Residual(nn.Module):
    """The outputs of a chain of 3×3 convolutions, side by side, plus a 1×1 shortcut."""

    def __init__(self, inputs: int, parts: Sequence[int]) -> None:
        super().__init__()
        self.chain = nn.ModuleList(make_conv_norm_relu(a, b) for a, b in pairwise([inputs, *parts]))
        self.shortcut = make_conv_norm_relu(inputs, sum(parts), kernel=1)[:2]
        self.last = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm2d(sum(parts)))

    def forward(self, x: Tensor) -> Tensor:
        outputs = [x]
        for conv in self.chain:
            outputs.append(conv(outputs[-1]))
        result: Tensor = self.last(torch.cat(outputs[1:], dim=1) + self.shortcut(x))
        return result


def build_multires_unet(
    *, channels: int, classes: int, window_zyx: Triple, widths: Sequence[int]
) -> nn.Module:
    """Return MultiResUNet. A block's convolutions have 1/6, 1/3 and 1/2 of its width."""

    def block(inputs: int, width: int, _level: int) -> nn.Module:
        return _Residual(inputs, (width // 6, width // 3, width - width // 6 - width // 3))

    def path(width: int, level: int) -> nn.Module:
        return nn.Sequential(*(_Residual(width, [width]) for _ in range(len(widths) - 1 - level)))

    return PlanarWrapper(PooledUNet(channels, classes, widths, block, path=path))
