"""SyncBN's options on torch's own batch norm."""

import torch.nn.functional as F
from torch import Tensor

from ...runtime._torch_private import BatchNorm
from ..stages._activations import activate, parse_activation
from ..stages._settings import fit_residual


class PlainBatchNorm(BatchNorm):
    """What a SyncBN reverts to where no torch class has its behaviour."""

    activation: str | None
    negative_slope: float
    fix_gamma: bool
    use_global_stats: bool

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.use_global_stats:
            z = F.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        else:
            z = super().forward(input)
        if residual is not None:
            z = z + fit_residual(residual, z)
        return activate(z, parse_activation(self.activation, self.negative_slope))
