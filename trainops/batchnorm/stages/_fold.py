"""A layer folded into the 1x1 convolution before it, in plain torch: y = x W^T + b is never made.

With this rank's M rows of x, their mean m and their scatter S = (x - m)^T (x - m):

    own mean of y = W m + b        own M2 = diag(W S W^T)

The ranks exchange those as any layer does. Backward, with g the gradient at the activation's input,
t = sum(g), A = g^T (x - m), and e = own mean - mean of all ranks:

    sum of g (y - mean) = rowsum(A * W) + t e

After their exchange, dy = s (g - T) - c (y - mean), with the scale s, the mean T of all g, and
c = s sum(g (y - mean)) / (count (variance + eps)). So:

    db = s (t - M T) - M c e
    dW = diag(s) A - diag(c) W S + db m^T
    dx = (g - T) diag(s) W - (x - m) W^T diag(c) W - (c e)^T W
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime._dtypes import wide
from ._activations import CURVES, Activation, activate
from ._arithmetic import as_applied, inverse_deviation, join_row, scale_of, split_row

MOST_INPUTS, MOST_OUTPUTS = 512, 2048  # of the kernels, which also need multiples of 8


class Convolution(NamedTuple):
    weight: Tensor  # (outputs, inputs, 1, 1)
    bias: Tensor | None
    # A call that is run has these applied to its x.
    stride: int = 1
    dtype: torch.dtype | None = None  # that autocast computes in
    kept: Tensor | None = None  # by forward, for a backward that is differentiated

    def repeated(self, x: Tensor) -> Tensor:
        """With `kept`, it has forward's values, and the derivatives of torch's own backward."""
        matrix, bias = self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype)
        if self.kept is None:
            return F.conv2d(x, matrix, bias)
        outputs, inputs = matrix.shape[:2]
        if x.is_cuda:  # as in csrc/batchnorm/folded.cpp
            used = self.kept[: 2 * outputs * inputs].view(x.dtype)
            offset = self.kept[(6 * inputs + 8) * outputs :][: 4 * outputs].view(torch.float32)
        else:
            used, offset = self.kept[:, :-1], self.kept[:, -1]
        used = used.reshape(matrix.shape)
        is_cast = self.weight.dtype != x.dtype  # then torch's backward reads autocast's copy
        y = F.conv2d(x, matrix - matrix.detach() + used if is_cast else matrix, bias)
        return y - y.detach() + F.conv2d(x.detach(), used, offset.to(x.dtype))


class Folded:
    """What the stages need to know of this rank's x and the convolution. Backward brings `kept`."""

    def __init__(self, x: Tensor, convolution: Convolution, kept: Tensor | None = None) -> None:
        matrix, bias = convolution.weight.flatten(1), convolution.bias
        if kept is None:  # rounded as autocast would
            bias = matrix.new_zeros(len(matrix)) if bias is None else bias
            kept = torch.cat([matrix, bias[:, None]], 1).to(x.dtype)
        self._x, dtype = x, wide(x.dtype)
        rows = _as_rows(x).to(dtype)
        centre = rows.mean(0)
        self._centred = rows - centre
        offset = self._centred.mean(0)  # how far rounding put the centre from the mean
        self._centred -= offset
        self._mean = centre.double() + offset
        # The small products are in float64, which is never TF32.
        self.kept, self._weight = kept, kept[:, :-1].double()
        # torch's backward reads autocast's copy, or else what a write to .data has left.
        self._current = matrix.double() if matrix.dtype == x.dtype else self._weight
        self._scatter = self._weight @ (self._centred.double().T @ self._centred.double())
        self._own_mean = self._weight @ self._mean + kept[:, -1]

    def collect_moments(self) -> Tensor:
        m2 = (self._scatter * self._weight).sum(1).clamp_min(0)
        return join_row(len(self._centred), self._own_mean, m2)

    def transform(
        self,
        residual: Tensor | None,
        moments: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        activation: Activation,
    ) -> Tensor:
        return self._image(
            activate(self._normalised(residual, moments, weight, bias, eps), activation)
        )

    def collect_gradient_sums(
        self,
        dy: Tensor,
        residual: Tensor | None,
        moments: Tensor,
        applied: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        activation: Activation,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
        """(sums, dweight, dbias, g)."""
        z = self._normalised(residual, moments, *as_applied(applied, weight, bias), eps)
        g = CURVES[activation.curve].backward(_as_rows(dy).to(z.dtype), z, activation)
        plain, product = g.sum(0).double(), (g.T @ self._centred).double()
        weighted = (product * self._weight).sum(1) + plain * self._apart(moments)
        return (
            join_row(len(g), plain, weighted),
            None
            if weight is None
            else (weighted * inverse_deviation(moments, eps)).to(weight.dtype),
            None if bias is None else plain.to(bias.dtype),
            self._image(g),
        )

    def gradients(
        self, g: Tensor, moments: Tensor, sums: Tensor, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(dx, dW, db), given the sums of all ranks."""
        g, rows, dtype = (
            _as_rows(g).to(self._centred.dtype),
            len(self._centred),
            self._centred.dtype,
        )
        count, plain, weighted = split_row(sums)
        scale, mean_g = scale_of(moments, weight, eps), plain / count
        c = scale * inverse_deviation(moments, eps) ** 2 * weighted / count
        apart = c * self._apart(moments)
        dbias = scale * (g.sum(0) - rows * mean_g) - rows * apart
        dweight = scale[:, None] * (g.T @ self._centred) - c[:, None] * self._scatter
        dweight += dbias[:, None] * self._mean
        dx = (g - mean_g.to(dtype)) @ (scale[:, None] * self._current).to(dtype)
        dx -= self._centred @ ((self._weight.T * c) @ self._current).to(dtype)
        return self._image(dx - apart @ self._current), dweight[..., None, None], dbias

    def _apart(self, moments: Tensor) -> Tensor:
        return self._own_mean - split_row(moments)[1]

    def _normalised(
        self,
        residual: Tensor | None,
        moments: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> Tensor:
        dtype, scale = self._centred.dtype, scale_of(moments, weight, eps)
        shift = scale * self._apart(moments) + (0 if bias is None else bias)
        z = self._centred @ self._weight.to(dtype).T * scale.to(dtype) + shift.to(dtype)
        return z if residual is None else z + _as_rows(residual)

    def _image(self, rows: Tensor) -> Tensor:
        """In the layout that the convolution's result would have."""
        x, layout = self._x, torch.channels_last
        layout = layout if x.is_contiguous(memory_format=layout) else torch.contiguous_format
        shape = len(x), rows.shape[1], *x.shape[2:]
        image = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
        return image.copy_(rows.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2))


def _as_rows(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(-1, image.shape[1])
