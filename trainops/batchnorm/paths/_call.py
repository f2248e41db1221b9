"""One call of a layer: all that a path needs to know."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from ..stages._activations import CURVES, LINEAR, Activation
from ..stages._fold import Convolution
from ..stages._pool import Pool
from ..stages._settings import Settings

# Running mean, running variance, number of batches, momentum.
Running = tuple[Tensor | None, Tensor | None, Tensor | None, float | None]
NO_UPDATE: Running = (None, None, None, None)


class Call:
    """`activation(bn(x) + residual)`.

    With `batch_statistics`, those of `group` normalise x and go into `running`. Without, `running`
    normalises it. A plain class: a named tuple costs the host several times as much.
    """

    # What the layer normalises in place of x. Only a call that is begun has one of these.
    convolution: Convolution | None = None
    first: Activation | None = None
    mask: Tensor | None = None  # such a call is never fused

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

    def settings(self) -> Settings:
        return Settings(self.weight, self.bias, self.eps, self.activation)

    def group_name(self) -> str | None:
        return None if self.group is None else self.group.group_name


class Begun(ABC):
    """A call whose statistics are collected, exchanged and recorded, and whose output is not made.

    So neither the order of the exchanges nor the buffers depend on what is fused into the output.
    """

    call: Call
    moments: Tensor | None = None  # its autograd node holds the exchange of backward
    can_be_added = False  # to another of its class, without an output of its own

    def takes(self, tensor: Tensor | None) -> bool:
        """Whether `tensor` can get its gradient through this call."""
        return (
            tensor is None
            or not tensor.requires_grad
            or self.moments is None
            or self.moments.requires_grad
        )

    def takes_activation(self, activation: Activation, has_residual: bool) -> bool:
        if self.call.first is not None:
            return activation.is_identity()
        if self.call.convolution is not None and activation.curve != LINEAR:
            return not has_residual and not CURVES[activation.curve].has_parameter
        return self.takes(activation.slopes)

    @abstractmethod
    def finish(self, residual: Any, activation: Activation, pool: Pool | None) -> Tensor:
        """May be called again. `residual` is a tensor, a Begun that `can_be_added`, or None."""
