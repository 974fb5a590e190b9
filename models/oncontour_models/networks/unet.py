"""The six networks of the lung paper (J Transl Med 2022, doi 10.1186/s12967-022-03732-w)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from oncontour_models.networks.attention import AttentionConfig, ResTransBlock
from oncontour_models.networks.blocks import (
    ResSEBlock,
    Triple,
    make_plain_block,
    make_segmentation_head,
)


@dataclass(frozen=True)
class Stage:
    """The kernel and the downsampling stride of one level, as (z, y, x)."""

    kernel: Triple
    stride: Triple


_KERNEL_2D, _KERNEL_3D, _UNIT_STRIDE = (1, 3, 3), (3, 3, 3), (1, 1, 1)
STAGES = {
    "2D": (Stage(_KERNEL_2D, _UNIT_STRIDE), *[Stage(_KERNEL_2D, (1, 2, 2))] * 4),
    "2.5D": (
        Stage(_KERNEL_2D, _UNIT_STRIDE),
        Stage(_KERNEL_2D, (1, 2, 2)),
        Stage(_KERNEL_3D, (1, 2, 2)),
        *[Stage(_KERNEL_3D, (2, 2, 2))] * 2,
    ),
    "3D": (Stage(_KERNEL_3D, _UNIT_STRIDE), *[Stage(_KERNEL_3D, (2, 2, 2))] * 4),
}


def compute_total_stride(stages: Sequence[Stage]) -> Triple:
    """Return the product of the strides of `stages`, as (z, y, x)."""
    z, y, x = (math.prod(stage.stride[axis] for stage in stages) for axis in range(3))
    return z, y, x


class UNet(nn.Module):
    """(batch, channels, z, y, x) to logits (batch, classes, z, y, x), background first."""

    def __init__(
        self,
        *,
        channels: int,
        classes: int,
        window_zyx: Triple,
        stages: Sequence[Stage],
        widths: Sequence[int],
        residual: bool,
        attention: AttentionConfig | dict[str, int] | None = None,
    ) -> None:
        super().__init__()
        bottom = len(stages) - 1

        def module(level: int, inputs: int, stride: Triple) -> nn.Sequential:
            rows = compute_total_stride(stages[level + 1 :])[1]
            block = partial(ResSEBlock, rows=rows) if residual else make_plain_block
            width, kernel = widths[level], stages[level].kernel
            return nn.Sequential(
                block(inputs, width, kernel, stride), block(width, width, kernel, _UNIT_STRIDE)
            )

        inputs = [channels, *widths]
        self.encoders = nn.ModuleList(module(n, inputs[n], stages[n].stride) for n in range(bottom))
        self.bottom = module(bottom, inputs[bottom], stages[bottom].stride)
        if attention:
            attention = AttentionConfig(**attention) if isinstance(attention, dict) else attention
            tokens = tuple(
                n // s for n, s in zip(window_zyx, compute_total_stride(stages), strict=True)
            )
            self.bottom[1] = ResTransBlock(widths[bottom], attention, tokens)
        decoder_levels = range(bottom - 1, -1, -1)
        self.ups = nn.ModuleList(
            nn.ConvTranspose3d(widths[n + 1], widths[n], stages[n + 1].stride, stages[n + 1].stride)
            for n in decoder_levels
        )
        self.decoders = nn.ModuleList(
            module(n, 2 * widths[n], _UNIT_STRIDE) for n in decoder_levels
        )
        self.decoder_widths = [widths[n] for n in decoder_levels]
        self.head = make_segmentation_head(nn.Conv3d, widths[0], classes)

    def compute_decoder_features(self, x: Tensor) -> list[Tensor]:
        """Return the output of each decoder stage, the coarsest first."""
        skips, stages = [], []
        for encoder in self.encoders:
            x = encoder(x)
            skips.append(x)
        x = self.bottom(x)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([up(x), skips.pop()], dim=1))
            stages.append(x)
        return stages

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.compute_decoder_features(x)[-1])
        return logits
