"""Convolutional blocks, among them the Res-SE blocks of TransResSEUnet2.5D."""

import torch
from torch import Tensor, nn

Triple = tuple[int, int, int]

_NEGATIVE_SLOPE = 0.01
_SE_REDUCTION = 4
_BACKGROUND_LOGIT = 4.0


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that is computed from the means of all channels."""

    def __init__(self, width: int, rows: int) -> None:
        """Its input's rows are a multiple of `rows`."""
        super().__init__()
        self._rows = rows
        hidden = max(1, width // _SE_REDUCTION)
        self.gate = nn.Sequential(
            nn.Linear(width, hidden),
            nn.LeakyReLU(_NEGATIVE_SLOPE),
            nn.Linear(hidden, width),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        pooled = x
        if torch.onnx.is_in_onnx_export() and self._rows > 1:
            # OpenVINO's mean is slow over few channels, and its pool is not.
            pooled = nn.functional.avg_pool3d(x, (1, self._rows, 1))
        gate: Tensor = self.gate(pooled.mean(dim=(2, 3, 4)))
        return x * gate[:, :, None, None, None]


class ResSEBlock(nn.Module):
    """The paper's block A where the stride or the width changes, and its block B otherwise."""

    def __init__(self, inputs: int, width: int, kernel: Triple, stride: Triple, rows: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _make_conv_norm(inputs, width, kernel, stride),
            nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True),
            _make_conv_norm(width, width, kernel, (1, 1, 1)),
            SqueezeExcite(width, rows),
        )
        same = inputs == width and stride == (1, 1, 1)
        self.shortcut = nn.Identity() if same else _make_conv_norm(inputs, width, (1, 1, 1), stride)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.leaky_relu(
            self.body(x) + self.shortcut(x), _NEGATIVE_SLOPE, inplace=True
        )


def make_plain_block(inputs: int, width: int, kernel: Triple, stride: Triple) -> nn.Module:
    """Return a 3D convolution, batch norm and leaky ReLU."""
    return nn.Sequential(
        _make_conv_norm(inputs, width, kernel, stride), nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True)
    )


def make_conv_norm_relu(
    inputs: int, width: int, *, kernel: int = 3, stride: int = 1, groups: int | None = None
) -> nn.Sequential:
    """Return a 2D convolution, batch norm (group norm with `groups`) and ReLU."""
    return nn.Sequential(
        nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False),
        nn.GroupNorm(groups, width) if groups else nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
    )


def make_segmentation_head(
    conv: type[nn.Conv2d | nn.Conv3d], inputs: int, classes: int
) -> nn.Module:
    """Return a 1×1 convolution to logits, biased to the background, since tumour is rare."""
    layer = conv(inputs, classes, 1)
    layer.bias = nn.Parameter(torch.tensor([_BACKGROUND_LOGIT] + [0.0] * (classes - 1)))
    return layer


def _make_conv_norm(inputs: int, width: int, kernel: Triple, stride: Triple) -> nn.Sequential:
    padding = (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2)
    return nn.Sequential(
        nn.Conv3d(inputs, width, kernel, stride, padding, bias=False), nn.BatchNorm3d(width)
    )
