"""One mask for all the layers of a model."""

import itertools
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from ..runtime._torch_private import BatchNorm
from ._layer import SyncBN
from .padding._blocks import Block, History
from .padding._mask import Mask
from .padding._neighbours import masked_forward
from .padding._reach import Reach, join

_OUTSIDE = "open trainops.masked outside the compiled code."


@torch.compiler.disable(reason=_OUTSIDE)
def masked(model: nn.Module, mask: Tensor | None) -> AbstractContextManager[None]:
    """A `with` block in which the layers of `model` leave out the padding. Its code stays as it is.

    Every SyncBN inside takes its statistics from the real positions alone. torch's convolution and
    pooling modules and `nn.GroupNorm` compute what they would on each sample without its padding.
    The mask follows convolutions and pools as they change the length, so one mask of the input
    also serves the layers after subsampling. A layer is matched by the sizes of its input.
    Attention, recurrent layers and the model's own functions still need the model's own mask.

    Backward may run after the block, also under activation checkpointing. Blocks nest: a layer
    takes the mask of the innermost block that it is in, unless its call has a `mask=`.

    Args:
        model: a converted model or a part of one. It may be fused, captured, compiled or in DDP.
        mask: bool or integer, true at the real positions: (batch, length), or (batch, ...) with
            size 1 on the axes that have no padding. It may be on the CPU. None turns masking off.

    Raises:
        TypeError: If the mask is of floats, or a batch norm that is not a SyncBN is training.
        ValueError: In the forward, if the mask does not fit the input of a SyncBN or of a
            convolution or pool that pads, or if it fits a layer's input in two ways.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"masked takes a module and then a mask, not a {type(model).__name__}.")
    if mask is not None:
        _check(model, mask)
    return _Masked(model, mask)


class _Masked(AbstractContextManager[None]):
    def __init__(self, model: nn.Module, mask: Tensor | None) -> None:
        self._model, self._mask = model, mask
        self._blocks: list[tuple[Block, History]] = []

    @torch.compiler.disable(reason=_OUTSIDE)
    def __enter__(self) -> None:
        model, layers = self._model, {}
        for name, module in model.named_modules():
            if isinstance(module, SyncBN) and module._reach is None:
                module._reach = Reach()
            reach = module._reach if isinstance(module, SyncBN) else masked_forward(module)
            if reach is not None:
                layers[name or type(module).__name__] = reach
        mask = None
        if self._mask is not None:
            like = next(itertools.chain(model.parameters(), model.buffers()), self._mask)
            mask = Mask(self._mask, like.device)
        history = join(layers)
        self._blocks.append((history.begin(mask), history))

    @torch.compiler.disable(reason=_OUTSIDE)
    def __exit__(self, *_: object) -> None:
        block, history = self._blocks.pop()
        history.end(block)


def _check(model: nn.Module, mask: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.is_floating_point() or mask.is_complex():
        kind = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(
            f"the mask must be a bool or integer tensor, true at real positions, not {kind}."
        )
    if mask.dim() == 0 or (mask.dim() == 1 and mask.dtype != torch.bool):
        raise ValueError(
            f"the mask must have shape (batch, length), not {tuple(mask.shape)}. From lengths, "
            "make it with torch.arange(length) < lengths[:, None]."
        )
    for name, module in model.named_modules():
        if isinstance(module, nn.DataParallel):
            raise TypeError(
                "DataParallel splits the batch, and not the mask. Use DistributedDataParallel."
            )
        if isinstance(module, BatchNorm) and not isinstance(module, SyncBN) and module.training:
            raise TypeError(
                f"{name or 'the model'!r} is not a SyncBN, and would count the padding. Call "
                "trainops.convert_sync_batchnorm(model) first, or mask only a part without it."
            )
