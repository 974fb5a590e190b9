"""The papers' Adam, or Muon for the layers' matrices with AdamW for the rest."""

from typing import Any, override

import torch
from torch import Tensor, nn

from oncontour_models.training.recipe import Schedule

_MIN_MATRIX_SIDE = 8
_MUON_GRADIENT_NORM = 2.0
_MUON_WARM_UP_STEPS = 50


class Float32Muon(torch.optim.Muon):
    """Muon with `match_rms_adamw` scaling and Nesterov momentum, orthogonalised in float32.

    torch multiplies in bfloat16, which a CPU without that type has to emulate.
    """

    @override
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        rate, momentum = group["lr"], group["momentum"]
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            velocity = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            velocity.lerp_(matrix.grad, 1 - momentum)
            update = self._orthogonalise(matrix.grad.lerp(velocity, momentum))
            matrix.mul_(1 - rate * group["weight_decay"])
            matrix.sub_(update, alpha=rate * 0.2 * max(matrix.shape) ** 0.5)

    def _orthogonalise(self, matrix: Tensor) -> Tensor:
        """The quintic Newton-Schulz iteration, on the side with the smaller Gram matrix."""
        if len(matrix) > matrix.shape[1]:
            return self._orthogonalise(matrix.T).T
        linear, cubic, quintic = self.defaults["ns_coefficients"]
        matrix = matrix / matrix.norm().clamp(min=self.defaults["eps"])
        for _ in range(self.defaults["ns_steps"]):
            gram = matrix @ matrix.T
            matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
        return matrix


class Optimiser:
    """The schedule's optimisers and learning rate.

    The network must be in channels-last layout, where a kernel is a matrix without a copy.
    """

    def __init__(self, network: nn.Module, schedule: Schedule) -> None:
        self._parameters, self._schedule = list(network.parameters()), schedule
        self._kernels = [
            (parameter, _as_matrix(parameter.detach()))
            for name, parameter in network.named_parameters()
            if schedule.optimiser == "muon"
            and name.endswith("weight")
            and parameter.ndim in (2, 4, 5)
            and min(parameter.shape[:2]) >= _MIN_MATRIX_SIDE
        ]
        kernel_ids = {id(parameter) for parameter, _ in self._kernels}
        other_parameters = [
            parameter for parameter in self._parameters if id(parameter) not in kernel_ids
        ]
        decay = schedule.weight_decay
        self._optimisers: list[torch.optim.Optimizer]
        if self._kernels:
            matrices = [matrix for _, matrix in self._kernels]
            is_slow = matrices[0].is_cpu and not has_native_cpu_bfloat16()
            muon = Float32Muon if is_slow else torch.optim.Muon
            self._optimisers = [
                muon(matrices, weight_decay=decay, adjust_lr_fn="match_rms_adamw"),
                torch.optim.AdamW(other_parameters, betas=(0.9, 0.99), weight_decay=0, fused=True),
            ]
        else:
            self._optimisers = [
                torch.optim.Adam(
                    other_parameters, betas=(0.9, 0.999), weight_decay=decay, fused=True
                )
            ]

    def step(self, step_count: int, progress: float) -> Tensor:
        """Update the weights, clear the gradients, and return their norm before clipping."""
        limit = _MUON_GRADIENT_NORM if self._kernels else torch.inf
        norm = nn.utils.clip_grad_norm_(self._parameters, limit)
        for parameter, matrix in self._kernels:
            matrix.grad = None if parameter.grad is None else _as_matrix(parameter.grad)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = compute_learning_rate(
                self._schedule, step_count, progress
            )
            optimiser.step()
        for parameter in self._parameters:
            parameter.grad = None
        return norm

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the state of each underlying optimiser."""
        return [optimiser.state_dict() for optimiser in self._optimisers]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Restore the result of `state_dict`."""
        for optimiser, state in zip(self._optimisers, states, strict=True):
            optimiser.load_state_dict(state)


def has_native_cpu_bfloat16() -> bool:
    """Return whether this CPU multiplies bfloat16 in hardware."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def compute_learning_rate(schedule: Schedule, step_count: int, progress: float) -> float:
    """Return the rate of step `step_count`, at `progress` (0 to 1) through the run."""
    rate = schedule.learning_rate
    if schedule.optimiser == "muon":
        rate *= min(1, step_count / _MUON_WARM_UP_STEPS)
    if schedule.lr_drop_fraction is None:
        return float(rate * (1 - progress) ** 0.9)
    return rate if progress < schedule.lr_drop_fraction else rate / 10


def _as_matrix(kernel: Tensor) -> Tensor:
    return kernel.movedim(1, -1).reshape(len(kernel), -1)
