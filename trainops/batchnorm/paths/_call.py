"""One call of a layer: all that is needed to run it."""

from typing import Any, NamedTuple

from torch import Tensor

from ..stages._activations import IDENTITY, Activation
from ..stages._fold import Convolution
from ..stages._pool import Pool


class Running(NamedTuple):
    mean: Tensor | None = None
    var: Tensor | None = None
    batches: Tensor | None = None
    momentum: float | None = None


class Outcome(NamedTuple):
    """What fusion made of a call, for the report."""

    pattern: str = ""  # as in "conv+bn+add+relu"
    reason: str = ""  # why it took no more
    apart: str = ""  # the parts of the pattern that torch ran, in the same form
    readers: str = ""  # the kernels that applied it, so that its output was never stored


class Inputs(NamedTuple):
    """What can have a gradient, or those gradients, in the order in which the ops return them."""

    x: Any
    convolution_weight: Any = None
    convolution_bias: Any = None
    weight: Any = None
    bias: Any = None
    slopes: Any = None
    residual: Any = None


NO_UPDATE, UNTRACED = Running(), Outcome()


class Call(NamedTuple):
    """`pool(activation(bn(convolution(x)) + residual))`, or `bn(activation(x)) + residual`."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    activation: Activation = IDENTITY
    residual: Tensor | None = None
    mask: Tensor | None = None
    # With them, those of `group` normalise x and go into `running`. Without, `running` does.
    batch_statistics: bool = True
    running: Running = NO_UPDATE
    group: str | None = None  # by name, which a graph can hold
    key: Tensor | None = None  # see _sites.py
    fusion: int = 0  # a level of fusion/_folding.py
    convolution: Convolution | None = None
    pool: Pool | None = None
    outcome: Outcome = UNTRACED
    own_moments: Tensor | None = None  # rows that cover x. The C++ nodes then skip that pass.
    affine: Tensor | None = None  # which they fill in place of the output: see spatial/_operand.py
    applied: Tensor | None = None  # in backward: the weights and biases that forward used

    def keeps_applied(self) -> bool:
        """Backward computes the activation's input again, maybe after a write through `.data`."""
        is_affine = self.weight is not None or self.bias is not None
        return is_affine and not (self.activation.is_identity() or self.activation.comes_first)

    def settings(self) -> tuple[Any, ...]:
        """The last arguments of every stage."""
        return self.weight, self.bias, self.eps, *self.activation

    def inputs(self) -> Inputs:
        matrix, offset = self.convolution[:2] if self.convolution else (None, None)
        slopes = self.activation.slopes
        return Inputs(self.x, matrix, offset, self.weight, self.bias, slopes, self.residual)

    def with_inputs(self, inputs: Inputs) -> "Call":
        matrix, offset = inputs.convolution_weight, inputs.convolution_bias
        kept = self.convolution.kept if self.convolution else None
        return self._replace(
            x=inputs.x,
            convolution=None if matrix is None else Convolution(matrix, offset, kept=kept),
            weight=inputs.weight,
            bias=inputs.bias,
            activation=self.activation._replace(slopes=inputs.slopes),
            residual=inputs.residual,
        )
