"""Runs a layer's call with what was put off before it, and puts off its own output."""

from typing import Any

from torch import Tensor

from ..paths import _choice
from ..paths._call import Call
from ..stages._activations import Activation
from ..stages._settings import check_input, fit_residual
from ._after import Normalised
from ._before import Source
from ._permits import permit_for
from ._placeholder import Placeholder, Work, materialise


def run_fused(
    layer: Any, x: Tensor, residual: Any, activation: Activation, may_wait: bool
) -> Tensor:
    source = x._work if type(x) is Placeholder and residual is None else None
    if (call := joined_call(layer, source, activation)) is None:
        x, source = materialise(x), None
        check_input(x, layer.num_features)
        residual = None if residual is None else fit_residual(materialise(residual), x)
        call = _noted(layer._call(x, residual, activation))

    permit = None
    if may_wait and residual is None and activation.is_identity() and _choice.can_begin(call):
        permit = permit_for(layer, call.x)
    if permit is not None:
        return Placeholder.of(Normalised(permit, _choice.begin(call)))
    if source is not None:
        return Normalised(source.permit, _choice.begin(call)).finish(activation)
    return _choice.run(call)


def joined_call(layer: Any, source: Work | None, activation: Activation) -> Call | None:
    """The layer's call with `source` as part of it, if that can be."""
    if not (isinstance(source, Source) and source.is_in_context()):
        return None
    call = layer._call(source.inputs[0], None, activation)
    fits = len(source.shape) >= 2 and source.shape[1] == layer.num_features
    return _noted(call) if fits and _choice.can_begin(call) and source.join(call) else None


def _noted(call: Call) -> Call:
    is_folded = call.convolution is not None
    if call.batch_statistics and call.layer._was_folded != is_folded:
        call.layer._was_folded = is_folded
    return call
