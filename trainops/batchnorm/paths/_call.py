"""One call of a layer: all that a path needs to know."""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from ..stages._activations import Activation
from ..stages._pool import Pool
from ..stages._settings import Settings

# Running mean, running variance, number of batches, momentum.
Running = tuple[Tensor | None, Tensor | None, Tensor | None, float | None]
NO_UPDATE: Running = (None, None, None, None)


class Call:
    """`pool(activation(bn(x) + residual))`.

    With `batch_statistics`, those of `group` normalise x and go into `running`. Without, `running`
    normalises it. A plain class: a named tuple costs the host several times as much.
    """

    def __init__(
        self,
        layer: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        activation: Activation,
        batch_statistics: bool,
        group: ProcessGroup | None,
        running: Running,
    ) -> None:
        self.layer, self.x, self.residual = layer, x, residual
        self.weight, self.bias, self.eps = weight, bias, layer.eps
        self.activation = activation
        self.batch_statistics, self.group, self.running = batch_statistics, group, running
        self.pool: Pool | None = None

    def settings(self) -> Settings:
        return Settings(self.weight, self.bias, self.eps, *self.activation)

    def group_name(self) -> str | None:
        return None if self.group is None else self.group.group_name
