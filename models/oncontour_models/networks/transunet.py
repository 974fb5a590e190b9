"""TransUNet (Chen et al. 2021) from our own blocks, with no pre-training."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from oncontour_models.networks.attention import AttentionConfig, ResTransBlock
from oncontour_models.networks.blocks import Triple, make_conv_norm_relu, make_segmentation_head
from oncontour_models.networks.planar import PlanarWrapper


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            make_conv_norm_relu(inputs, width // 4, kernel=1),
            make_conv_norm_relu(width // 4, width // 4, stride=stride),
            make_conv_norm_relu(width // 4, width, kernel=1)[:2],
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = make_conv_norm_relu(inputs, width, kernel=1, stride=stride)[:2]

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


class _TransUNet(nn.Module):
    """A ResNet down to a sixteenth, a Transformer, and a cascade of four upsamplers."""

    def __init__(
        self,
        channels: int,
        classes: int,
        tokens: tuple[int, ...],
        width: int,
        depths: Sequence[int],
        attention: AttentionConfig,
    ) -> None:
        super().__init__()
        skips = [width, 4 * width, 8 * width, 16 * width]
        self.encoders = nn.ModuleList([make_conv_norm_relu(channels, width, kernel=7, stride=2)])
        for (inputs, outputs), depth in zip(pairwise(skips), depths, strict=True):
            rest = (_Bottleneck(outputs, outputs, 1) for _ in range(depth - 1))
            self.encoders.append(nn.Sequential(_Bottleneck(inputs, outputs, 2), *rest))
        self.transformer = ResTransBlock(skips[-1], attention, tokens)
        self.narrow = make_conv_norm_relu(skips[-1], 8 * width)
        ups = pairwise([8 * width, 4 * width, 2 * width, width, max(width // 4, 8)])
        self.decoders = nn.ModuleList(
            nn.Sequential(
                make_conv_norm_relu(inputs + skip, outputs), make_conv_norm_relu(outputs, outputs)
            )
            for (inputs, outputs), skip in zip(ups, [*skips[-2::-1], 0], strict=True)
        )
        self.head = make_segmentation_head(nn.Conv2d, max(width // 4, 8), classes)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for encoder in self.encoders:
            x = encoder(x)
            skips.append(x)
        x = self.narrow(self.transformer(skips.pop()))
        for decoder in self.decoders:
            x = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = decoder(torch.cat([x, skips.pop()], dim=1) if skips else x)
        logits: Tensor = self.head(x)
        return logits


def build_trans_unet(
    *,
    channels: int,
    classes: int,
    window_zyx: Triple,
    width: int,
    depths: Sequence[int],
    attention: AttentionConfig,
) -> nn.Module:
    """Return TransUNet, with a stem of `width` channels and `depths` blocks in its three stages."""
    tokens = tuple(size // 16 for size in window_zyx[1:])
    return PlanarWrapper(_TransUNet(channels, classes, tokens, width, depths, attention))
