"""Cross-entropy plus Dice losses, and the deep supervision wrapper that applies them."""

from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool3d, binary_cross_entropy_with_logits

from oncontour_models.networks.unet import UNet
from oncontour_models.training.recipe import Recipe
from oncontour_models.training.sampling.spatial import Crop
from oncontour_models.training.sites import get_training_site

_BALANCED_SMOOTHING_VOXELS = 20.0
_PLAIN_SMOOTHING_VOXELS = 1e-5
_STRUCTURE_BIAS = -4.0
_SPATIAL = (2, 3, 4)


class SegmentationLoss(nn.Module):
    """Binary cross-entropy plus Dice for each structure, over the crops that annotate it.

    The plain loss is the papers' sum of the two. In the `balanced` one, Dice over the batch
    penalises false lesions in empty crops, and Dice per crop keeps a small tumour from being
    outweighed by a large one.
    """

    def __init__(self, *, balanced: bool) -> None:
        from monai.losses.dice import DiceLoss  # takes seconds, which an export should not pay

        super().__init__()
        self._balanced = balanced
        smoothing = _BALANCED_SMOOTHING_VOXELS if balanced else _PLAIN_SMOOTHING_VOXELS
        self._crop_dice, self._batch_dice = (
            DiceLoss(reduction="none", smooth_nr=smoothing, smooth_dr=smoothing, batch=batch)
            for batch in (False, True)
        )

    def forward(self, log_odds: Tensor, labels: Tensor, is_annotated: Tensor) -> Tensor:
        """Return the loss of (batch, K, z, y, x) `log_odds` against `labels` from 0 to 1.

        `is_annotated` is (batch, K), of zeros and ones. The label is empty where it is zero.
        """
        entropies = binary_cross_entropy_with_logits(log_odds, labels, reduction="none")
        entropy = _average_where(entropies.mean(dim=_SPATIAL), is_annotated)
        probabilities = log_odds.sigmoid() * is_annotated[:, :, None, None, None]
        crop_dices = self._crop_dice(probabilities, labels).view_as(is_annotated)
        if not self._balanced:
            return entropy + _average_where(crop_dices, is_annotated)
        batch_dices = self._batch_dice(probabilities, labels).flatten()
        batch_dice = _average_where(batch_dices, is_annotated.amax(dim=0))
        crop_dice = _average_where(crop_dices, labels.sum(dim=_SPATIAL) > 0)
        return 2 * entropy + (batch_dice + crop_dice) / 2


def compute_log_odds(logits: Tensor) -> Tensor:
    """Return (batch, K, z, y, x): each structure's log-odds under the softmax of `logits`.

    The other structures count as background, so a structure's loss never needs their labels.
    """
    classes = logits.float().unbind(dim=1)
    return torch.stack(
        [
            classes[index] - reduce(torch.logaddexp, classes[:index] + classes[index + 1 :])
            for index in range(1, len(classes))
        ],
        dim=1,
    )


def _average_where(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


class DeepSupervisionWrapper(nn.Module):
    """A network with its loss.

    With deep supervision, each coarser stage of the decoder also predicts the structures and the
    site's auxiliary targets.
    """

    def __init__(self, network: nn.Module, recipe: Recipe, *, mixed_precision: bool) -> None:
        super().__init__()
        self.network, self.heads = network, nn.ModuleList()
        self._loss = SegmentationLoss(balanced=recipe.schedule.loss == "balanced")
        self._mixed_precision, self._site = mixed_precision, get_training_site(recipe.task)
        self._structure_count = len(recipe.task.structures)
        if recipe.schedule.deep_supervision and isinstance(network, UNet):
            biases = [_STRUCTURE_BIAS] * self._structure_count
            biases += [0.0] * self._site.auxiliary_target_count
            for width in network.decoder_widths[:-1]:
                head = nn.Conv3d(width, len(biases), 1)
                head.bias = nn.Parameter(torch.tensor(biases))
                self.heads.append(head)

    def build_targets(self, crops: list[Crop], *, alternative: bool = False) -> Tensor:
        """Return (batch, layers, z, y, x): the labels, or their `alternative`, then auxiliaries."""
        labels = torch.stack(
            [
                crop.alternative_label[None]
                if alternative and crop.alternative_label is not None
                else crop.labels
                for crop in crops
            ]
        )
        auxiliaries = self._site.build_auxiliary_targets(crops, labels) if self.heads else []
        return torch.cat([labels, *auxiliaries], dim=1)

    def forward(
        self, images: Tensor, targets: Tensor, is_annotated: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, and the (batch, z, y, x) mask of any annotated structure predicted."""
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self._mixed_precision):
            if isinstance(self.network, UNet):
                *coarse, fine = self.network.compute_decoder_features(images)
                logits = self.network.head(fine)
                outputs = [head(stage) for head, stage in zip(self.heads, coarse, strict=False)]
            else:
                logits, outputs = self.network(images), []
        count, log_odds = self._structure_count, compute_log_odds(logits)
        loss = self._loss(log_odds, targets[:, :count], is_annotated)
        for level, output in enumerate(reversed(outputs), start=1):
            stride = [a // b for a, b in zip(targets.shape[2:], output.shape[2:], strict=True)]
            targets, output = avg_pool3d(targets, stride), output.float()
            loss = loss + self._loss(output[:, :count], targets[:, :count], is_annotated) / 2**level
            if self._site.auxiliary_target_count:
                auxiliary = binary_cross_entropy_with_logits(output[:, count:], targets[:, count:])
                loss = loss + auxiliary / 2
        return loss, (log_odds * is_annotated[:, :, None, None, None] > 0).any(dim=1)
