"""Initial weights that do not depend on how the classes are split."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .shards._split import Split

# They are drawn in blocks of about this many values, each from its own seed.
_BLOCK_ELEMENTS = 1 << 22


@torch.no_grad()
def initialise(
    weight: Tensor,
    bias: Tensor | None,
    split: Split,
    fan_in: int,
    init: Callable[[Tensor], object] | None,
) -> None:
    """With nn.Linear's distribution, unless `init` fills the weight."""
    if weight.is_meta:
        return
    seed = int(torch.randint(1 << 62, (), device="cpu"))
    generator, bound = torch.Generator(weight.device), fan_in**-0.5
    step = math.ceil(_BLOCK_ELEMENTS / weight.shape[1])
    start, stop = split.classes.start, split.classes.stop
    for first in range(start - start % step, stop, step):
        generator.manual_seed(seed + first)
        low, high = max(first, start), min(first + step, stop)
        for parameter in (weight,) if bias is None else (weight, bias):
            shape = (min(step, split.num_classes - first), *parameter.shape[1:])
            block = parameter.new_empty(shape).uniform_(-bound, bound, generator=generator)
            if init is not None and parameter is weight:
                _fill(block, init, seed + first)
            parameter[low - start : high - start] = block[low - first : high - first]


def _fill(block: Tensor, init: Callable[[Tensor], object], seed: int) -> None:
    """`init` draws from the default generators, which are seeded for it and then put back."""
    gpus = [block.device.index] if block.is_cuda else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        for generator in torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus):
            generator.manual_seed(seed + (1 << 62))
        result = init(block)
    if isinstance(result, Tensor) and result.data_ptr() != block.data_ptr():
        raise ValueError("init must fill its argument in place, but returned another tensor.")
