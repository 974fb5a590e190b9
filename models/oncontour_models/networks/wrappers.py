"""Small networks around trained ones, so that each exports as one file."""

from collections.abc import Sequence

from torch import Tensor, nn


class Ensemble(nn.Module):
    """The mean of its members' logits."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.members[0](x)
        for member in list(self.members)[1:]:
            total = total + member(x)
        return total / len(self.members)


class NetworkAdapter(nn.Module):
    """Another tool's network, given our 0…1 channels, with its classes in our order."""

    def __init__(
        self, network: nn.Module, *, scale: float, offset: float, order: list[int]
    ) -> None:
        super().__init__()
        self.network, self.scale, self.offset, self.order = network, scale, offset, order

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.network(x * self.scale + self.offset)
        return logits if self.order == sorted(self.order) else logits[:, self.order]
