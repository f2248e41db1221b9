"""SyncBN's options on torch's own batch norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime._torch_private import BatchNorm
from .._layer import patches
from ..stages._activations import activate, parse_activation
from ..stages._arithmetic import without_padding
from ..stages._checks import check_mask, fit_residual


class PlainBatchNorm(BatchNorm):
    """What a SyncBN reverts to where no torch class has its behaviour."""

    activation: str | None
    negative_slope: float
    fix_gamma: bool
    use_global_stats: bool
    _is_reverted = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        patches().install()

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(
        self, input: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        if self.training and isinstance(input, torch.fx.Proxy) and input.tracer.root is not self:
            return self._as_node(input, residual, mask)
        if mask is None:
            z = self._normalise(input)
        else:
            check_mask(mask, input)
            z = self._normalise_masked(input, mask)
        if residual is not None:
            z = z + fit_residual(residual, z)
        z = without_padding(z, mask)
        return activate(z, parse_activation(self.activation, self.negative_slope))

    def _as_node(self, x: Any, residual: Any, mask: Any) -> Any:
        """Traced through, it would stay in training mode, and could not be converted again."""
        arguments = (x,) if residual is None else (x, residual)
        named = {} if mask is None else {"mask": mask}
        return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), arguments, named)

    def _normalise(self, x: Tensor) -> Tensor:
        if not self.use_global_stats:
            return super().forward(x)
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )

    def _normalise_masked(self, x: Tensor, mask: Tensor) -> Tensor:
        if self.use_global_stats or not (self.training or self.running_mean is None):
            return self._normalise(without_padding(x, mask))
        real = self._normalise(x.movedim(1, -1)[mask])
        return torch.zeros_like(x).movedim(1, -1).index_put((mask,), real).movedim(-1, 1)
