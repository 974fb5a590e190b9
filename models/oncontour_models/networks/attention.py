"""The Transformer that both papers put into a U-Net."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class AttentionConfig:
    """A Transformer's token width, layer count, head count and hidden MLP width."""

    width: int
    layers: int
    heads: int
    mlp_width: int


class TransformerLayer(nn.Module):
    """Pre-LN self-attention and MLP, each added to its input."""

    def __init__(self, attention: AttentionConfig) -> None:
        super().__init__()
        width = attention.width
        self.heads = attention.heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, attention.mlp_width),
            nn.GELU(),
            nn.Linear(attention.mlp_width, width),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(q, k, v)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return torch.add(tokens, self.mlp(tokens))


class ResTransBlock(nn.Module):
    """Self-attention over every voxel or pixel of its input, added to that input."""

    def __init__(self, width: int, attention: AttentionConfig, tokens: tuple[int, ...]) -> None:
        super().__init__()
        conv = nn.Conv3d if len(tokens) == 3 else nn.Conv2d
        self.embed = conv(width, attention.width, 1)
        self.position = nn.Parameter(torch.zeros(1, attention.width, *tokens))
        self.layers = nn.Sequential(*(TransformerLayer(attention) for _ in range(attention.layers)))
        self.project = conv(attention.width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.apply_attention(x)

    def apply_attention(self, x: Tensor) -> Tensor:
        """Return the attention branch alone, in the shape of `x`."""
        features = self.embed(x) + self._crop_position(x)
        tokens = self.layers(features.flatten(2).transpose(1, 2))
        attended: Tensor = self.project(tokens.transpose(1, 2).reshape(features.shape))
        return attended

    def _crop_position(self, x: Tensor) -> Tensor:
        """A crop smaller than the window takes the middle of the embedding."""
        position: Tensor = self.position
        for axis in range(2, x.ndim):
            size = x.shape[axis]
            position = position.narrow(axis, (position.shape[axis] - size) // 2, size)
        return position


class PatchAttention(ResTransBlock):
    """The same over the means of square patches, where there are too many pixels."""

    def __init__(
        self, width: int, attention: AttentionConfig, size_yx: tuple[int, int], patch: int
    ) -> None:
        super().__init__(width, attention, tuple(size // patch for size in size_yx))
        self.patch = patch

    def forward(self, x: Tensor) -> Tensor:
        attended = self.apply_attention(nn.functional.avg_pool2d(x, self.patch))
        upsampled: Tensor = nn.functional.interpolate(
            attended, scale_factor=self.patch, mode="bilinear"
        )
        return x + upsampled
