"""A layer's output, put off to take up the addition, activation and max pool that follow."""

from typing import Any

from torch import Tensor, nn

from ..paths._call import Begun
from ..stages._activations import IDENTITY, LINEAR, Activation, activate, can_be_pooled
from ..stages._pool import Pool, max_pool
from ._placeholder import Permit, Placeholder, Work, materialise
from ._spellings import ADDS, ADDS_IN_PLACE, as_activation, as_pool


class Normalised(Work):
    """`bn(x) + residual`, or, while it waits for a pool, `activation(bn(x))`."""

    is_folded = False
    _residual: "Tensor | Normalised | None" = None
    _activation: Activation | None = None

    def __init__(
        self,
        permit: Permit,
        begun: Begun,
        residual: "Tensor | Normalised | None" = None,
        activation: Activation | None = None,
    ) -> None:
        call = begun.call
        x, inputs = call.x, [call.x, call.weight, call.bias]
        shape = x.shape
        if call.convolution is not None:
            self.is_folded = True
            inputs += call.convolution
            shape = shape[0], call.layer.num_features, *shape[2:]  # type: ignore[assignment]
        if not call.batch_statistics:
            inputs += call.running[:2]
        if residual is not None:
            inputs += residual.inputs if isinstance(residual, Normalised) else [residual]
        super().__init__(permit, [t for t in inputs if t is not None], shape, x.dtype)
        self.begun, self._residual, self._activation = begun, residual, activation

    def compute(self) -> Tensor:
        return self.finish(self._activation or IDENTITY)

    def finish(self, activation: Activation, pool: Pool | None = None) -> Tensor:
        self.check()
        begun, residual = self.begun, self._residual
        if not begun.takes_activation(activation, residual is not None):
            return max_pool(activate(self.finish(IDENTITY), activation), pool)
        if isinstance(residual, Normalised):
            residual = residual.begun if activation.curve == LINEAR else residual.compute()  # type: ignore[assignment]
        return begun.finish(residual, activation, pool)

    def take(self, own: Placeholder, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        if function in ADDS or function in ADDS_IN_PLACE:
            is_plain = len(args) == 2 and not kwargs
            return _add(args[0], args[1], function in ADDS_IN_PLACE) if is_plain else None
        if own is not args[0]:
            return None
        if self._activation is not None:
            pool = as_pool(function, args[1:], kwargs)
            return pool and self.finish(self._activation, pool)
        found = as_activation(function, args[1:], kwargs)
        if found is None or not self._fits(found[0].slopes):
            return None
        activation, in_place = found
        awaits_pool = self._residual is None and _expected(self).endswith("max_pool")
        if awaits_pool and can_be_pooled(activation):
            self.check()
            activated = Normalised(self.permit, self.begun, None, activation)
            return becomes(own if in_place else None, activated)
        y = self.finish(activation)
        return own._settle(y) if in_place else y

    def _fits(self, slopes: Any) -> bool:
        if slopes is None:
            return True
        is_plain = type(slopes) in (Tensor, nn.Parameter) and slopes.device == self.inputs[0].device
        return is_plain and slopes.shape in ((1,), (self.shape[1],))

    def is_bare(self) -> bool:
        return self._residual is None and self._activation is None and self.is_in_context()

    def adding(self, other: Any) -> "Normalised | None":
        """This with `other`, a tensor or a placeholder, as its residual."""
        theirs = _work_of(other)
        if theirs is not None and (theirs.shape, theirs.dtype) == (self.shape, self.dtype):
            is_lazy = (
                theirs.is_bare() and theirs.begun.can_be_added and self.begun.call.first is None
            )
            if (
                is_lazy
                and type(theirs.begun) is type(self.begun)
                and self.begun.takes(theirs.begun.moments)
            ):
                self.check(), theirs.check()  # type: ignore[func-returns-value]
                return Normalised(self.permit, self.begun, theirs)
        other = materialise(other)
        is_plain = type(other) in (Tensor, nn.Parameter)
        if not (is_plain and self._is_alike(other) and self.begun.takes(other)):
            return None
        self.check()
        return Normalised(self.permit, self.begun, other)

    def _is_alike(self, other: Tensor) -> bool:
        own = self.shape, self.dtype, self.inputs[0].device
        is_dense = not (other.is_inference() or other.is_sparse)
        return is_dense and (other.shape, other.dtype, other.device) == own


def _add(left: Any, right: Any, in_place: bool) -> Tensor | None:
    first, second = _work_of(left), _work_of(right)
    if in_place and (first is None or left is right):  # others may hold the tensor that changes
        return None
    # The layer that is folded takes the other, which can then do without an output of its own.
    host, other = (first, right) if first and first.is_bare() else (None, None)
    if second and second.is_bare() and (host is None or second.is_folded > host.is_folded):
        host, other = second, left
    if host is None:
        return None
    if (
        in_place
        and other is left
        and first is not None
        and (first.shape, first.dtype) == (host.shape, host.dtype)
    ):
        other = Placeholder.of(first)  # `left` is about to stand for the sum
    elif in_place and other is left:
        return None
    if (total := host.adding(other)) is None:
        return None
    # An addition with no activation to come is made at once, before other code meets it.
    if not ("+" in _expected(first) or "+" in _expected(second)):
        return left._settle(total.compute()) if in_place else total.compute()
    return becomes(left if in_place else None, total)


def _expected(work: Normalised | None) -> str:
    return (work and work.begun.call.layer._fusion) or ""


def _work_of(value: Any) -> Normalised | None:
    work = value._work if type(value) is Placeholder else None
    return work if isinstance(work, Normalised) else None


def becomes(changed: Placeholder | None, work: Normalised) -> Placeholder:
    if changed is None:
        return Placeholder.of(work)
    changed._work = work
    return changed
