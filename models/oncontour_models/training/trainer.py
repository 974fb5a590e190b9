"""The state of a training run, and one step of it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from oncontour_core.errors import OncontourError
from oncontour_models.inference.engines.torchscript import (
    convert_to_channels_last,
    create_torch_runtime,
)
from oncontour_models.inference.runtime import Runtime
from oncontour_models.networks.registry import get_network_spec
from oncontour_models.training.corrections import CorrectionSimulator
from oncontour_models.training.distributed import DistributedContext
from oncontour_models.training.losses import DeepSupervisionWrapper
from oncontour_models.training.optimiser import Optimiser, has_native_cpu_bfloat16
from oncontour_models.training.recipe import Recipe
from oncontour_models.training.sampling.crop_sampler import CropSampler
from oncontour_models.training.sampling.hard_negatives import (
    HardNegative,
    find_false_positive_blocks,
    locate_false_positive,
)
from oncontour_models.training.sampling.random_source import RandomSource
from oncontour_models.training.sampling.spatial import SpatialTransform

_AVERAGING_FRACTION = 0.1  # of the steps so far


class Trainer:
    """A network with its optimiser and the running average of its weights.

    A step's results are read only once the next batch is drawn, so that a GPU stays busy.
    """

    def __init__(
        self,
        recipe: Recipe,
        sampler: CropSampler,
        context: DistributedContext,
        *,
        initial_weights: dict[str, Tensor] | None = None,
        compiled: bool = False,
    ) -> None:
        self.recipe, self.sampler, self.distributed = recipe, sampler, context
        self.step_count = 0
        self.losses: list[float] = []
        self._mixed_precision = _supports_bfloat16(context.device, recipe)
        torch.manual_seed(recipe.seed)
        network = recipe.build_network()
        if initial_weights:
            network.load_state_dict(initial_weights)
        self._wrapper = DeepSupervisionWrapper(
            network, recipe, mixed_precision=self._mixed_precision
        )
        convert_to_channels_last(self._wrapper.to(context.device))
        fraction = _AVERAGING_FRACTION if recipe.schedule.weight_selection == "average" else 0
        self._average = AveragedModel(
            network, multi_avg_fn=partial(_update_average, fraction), use_buffers=True
        )
        self._average.eval().requires_grad_(False).update_parameters(network)
        self._optimiser = Optimiser(self._wrapper, recipe.schedule)
        self._forward = context.wrap_ddp(self._wrapper)
        self._compiled_forward = (
            torch.compile(self._forward, dynamic=False) if compiled else self._forward
        )
        self._corrections = CorrectionSimulator(recipe)
        self._pending_metrics: tuple[list[SpatialTransform], Tensor] | None = None
        self._new_hard_negatives: list[HardNegative] = []

    @property
    def ema_network(self) -> nn.Module:
        """The running average of the weights or, with `keep = "best"`, the latest weights."""
        self.flush_step_metrics()
        return self._average.module

    def step(self, progress: float) -> None:
        """Draw a batch and update the weights. `progress` is the fraction of the run, 0 to 1."""
        schedule, window = self.recipe.schedule, self.recipe.task.window_zyx
        random_source = RandomSource(
            [self.recipe.seed, self.step_count, self.distributed.rank], self.distributed.device
        )
        # Batch norm over a few crops, and squeeze-and-excitation over a small one, see other
        # statistics than a served window gives them. The end of the run closes that gap.
        is_batch_norm_frozen = progress >= schedule.freeze_batch_norm_from
        shape, count = schedule.patch_size_zyx, schedule.batch_size
        if is_batch_norm_frozen and self.step_count % schedule.full_window_interval == 0:
            shape, count = window, max(1, round(count * math.prod(shape) / math.prod(window)))
        crops = [self.sampler.draw_crop(shape, random_source) for _ in range(count)]
        images, targets = self.sampler.build_input_batch(crops), self._wrapper.build_targets(crops)
        if is_promptable := bool(self.recipe.task.prompt_channel_count):
            images, targets, alternatives = self._corrections.extend_batch(
                images, targets, self._wrapper.build_targets(crops, alternative=True), random_source
            )
        # Only a refiner has carried crops, and it has one structure.
        flags = [crop.is_annotated for crop in crops] + [(True,)] * (len(images) - count)
        is_annotated = random_source.to_tensor(flags)
        self.flush_step_metrics()
        self.sampler.hard_negatives.extend(self._new_hard_negatives)
        self._new_hard_negatives.clear()

        if self._wrapper.training == is_batch_norm_frozen:
            self._wrapper.train(not is_batch_norm_frozen)
        forward = self._forward if is_batch_norm_frozen else self._compiled_forward
        loss, predicted = forward(images, targets, is_annotated)
        loss.backward()
        self.step_count += 1
        norm = self._optimiser.step(self.step_count, progress)
        if is_promptable and schedule.carried_count:
            self._corrections.carry_errors(images, alternatives, predicted, random_source)
        foreground = targets[:count, : len(self.recipe.task.structures)].amax(dim=1)
        blocks = find_false_positive_blocks(predicted[:count], foreground)
        metrics = torch.cat([torch.stack([loss.detach(), norm])[None], blocks])
        self._pending_metrics = [crop.transform for crop in crops], metrics

    def flush_step_metrics(self) -> None:
        """Read the last step's loss and hard negatives, and add its weights to the average.

        Raises `OncontourError` if its gradient was not finite.
        """
        if self._pending_metrics is None:
            return
        (transforms, metrics), self._pending_metrics = self._pending_metrics, None
        (loss, norm), *blocks = metrics.tolist()
        if not math.isfinite(norm):
            raise OncontourError(
                "Training diverged. Lower learning_rate, and run the same command to resume.",
                code="training_diverged",
            )
        self.losses.append(loss)
        self._average.update_parameters(self._wrapper.network)  # it synchronises the device too
        for transform, (fraction, block_index) in zip(transforms, blocks, strict=True):
            index = locate_false_positive(fraction, block_index, transform.shape_zyx)
            if index is not None and (
                hard_negative := self.sampler.make_hard_negative(transform, index)
            ):
                self._new_hard_negatives.append(hard_negative)

    def predict(self, images: Tensor) -> Tensor:
        """Return the logits of the averaged network for (batch, channels, z, y, x) `images`."""
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self._mixed_precision):
            logits: Tensor = self.ema_network(
                images.contiguous(memory_format=torch.channels_last_3d)
            )
        return logits

    def create_runtime(self) -> Runtime:
        """Serve the averaged weights, as they are at each call."""
        precision = "bf16" if self._mixed_precision else "f32"
        batch = 16 if self.recipe.task.is_planar else 1
        return create_torch_runtime(self.predict, self.distributed.device, precision, batch)

    def state_dict(self) -> dict[str, Any]:
        """Return all that resumes the run exactly. Every process must call it."""
        self.flush_step_metrics()
        return {
            "steps": self.step_count,
            "losses": self.losses,
            "learner": self._wrapper.state_dict(),
            "result": self.ema_network.state_dict(),
            "optimiser": self._optimiser.state_dict(),
            "carried": self.distributed.all_gather(
                [tensor.cpu() for tensor in self._corrections.carried]
            ),
            "mistakes": self.distributed.all_gather(
                [list(self.sampler.hard_negatives), self._new_hard_negatives]
            ),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.step_count, self.losses = state["steps"], list(state["losses"])
        self._wrapper.load_state_dict(state["learner"])
        self.ema_network.load_state_dict(state["result"])
        self._average.n_averaged.fill_(self.step_count + 1)
        self._optimiser.load_state_dict(state["optimiser"])
        known, new = state["mistakes"][self.distributed.rank % len(state["mistakes"])]
        self.sampler.hard_negatives.extend(known)
        self._new_hard_negatives.extend(new)
        carried = state.get("carried", [[]])
        self._corrections.carried = carried[self.distributed.rank % len(carried)]


def _supports_bfloat16(device: torch.device, recipe: Recipe) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # With 2 slices at the coarsest stage, torch 2.13 computes wrong bf16 gradients on the CPU.
    coarsest = recipe.schedule.patch_size_zyx[0] // get_network_spec(recipe.network).stride_zyx[0]
    return has_native_cpu_bfloat16() and (recipe.task.is_planar or coarsest >= 4)


def _update_average(
    fraction: float, averaged: Sequence[Tensor], current: Sequence[Tensor], step_count: Tensor | int
) -> None:
    """An exponential moving average whose time constant is `fraction` of `step_count`."""
    if averaged[0].is_floating_point():
        torch._foreach_lerp_(list(averaged), list(current), 1 / (1 + fraction * int(step_count)))
