"""The rank and device of this process, alone or under `torchrun`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn

_COLLECTIVE_TIMEOUT = timedelta(hours=12)  # the others wait while the first prepares or validates


@dataclass(frozen=True)
class DistributedContext:
    """The device of this process, and its rank among `world_size`."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this process is the one that writes files."""
        return self.rank == 0

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of every process, by rank. Every process must call it."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def wrap_ddp(self, network: nn.Module) -> nn.Module:
        """Wrap `network` in `DistributedDataParallel` if there are several processes."""
        if self.world_size == 1:
            return network
        return nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)


@contextmanager
def join_process_group() -> Iterator[DistributedContext]:
    """Select this process's GPU, if any, and join the group that `torchrun` started, if any."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if not distributed.is_torchelastic_launched():
        yield DistributedContext(device)
        return
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT
    )
    try:
        yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
