"""What the 2D networks share: the U, and windows that are one slice deep."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from oncontour_models.networks.blocks import make_segmentation_head


class PlanarWrapper(nn.Module):
    """A network of (batch, channels, y, x) as one of (batch, channels, 1, y, x)."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.network(x.squeeze(2))
        return logits.unsqueeze(2)


class PooledUNet(nn.Module):
    """Max-pooling down and transposed convolutions up, around modules of the caller's making.

    `module(inputs, width, level)` makes one, and `path(width, level)` what a skip passes through.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        widths: Sequence[int],
        module: Callable[[int, int, int], nn.Module],
        *,
        bottom_modules: int = 1,
        path: Callable[[int, int], nn.Module] = nn.Identity,
    ) -> None:
        super().__init__()
        *upper, deepest = widths
        steps = list(enumerate(pairwise([channels, *upper])))
        self.encoders = nn.ModuleList(module(a, b, level) for level, (a, b) in steps)
        self.paths = nn.ModuleList(path(width, level) for level, width in enumerate(upper))
        inputs = [upper[-1], *[deepest] * (bottom_modules - 1)]
        self.bottom = nn.Sequential(*(module(width, deepest, len(upper)) for width in inputs))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairwise(widths[::-1]))
        self.decoders = nn.ModuleList(module(2 * b, b, level) for level, (_, b) in steps[::-1])
        self.head = make_segmentation_head(nn.Conv2d, widths[0], classes)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for encoder, path in zip(self.encoders, self.paths, strict=True):
            x = encoder(x)
            skips.append(path(x))
            x = nn.functional.max_pool2d(x, 2)
        x = self.bottom(x)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([up(x), skips.pop()], dim=1))
        logits: Tensor = self.head(x)
        return logits
