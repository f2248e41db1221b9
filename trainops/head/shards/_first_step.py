"""What must hold before an optimiser's first step on a rank's classes."""

import contextlib
import copy
import inspect
import warnings
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from ...runtime._groups import stack_ranks
from ...runtime._trees import leaves
from ._split import Split

_DENSE_ONLY = (
    *(optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
    *(optim.Adadelta, optim.Adafactor, optim.ASGD),
)
_COMPARED_ROWS = 4


def refuse_dense_only(optimizer: Optimizer, group: dict[str, Any]) -> None:
    is_limited = isinstance(optimizer, optim.SGD | optim.Adagrad)
    option = next((name for name in ("weight_decay", "fused") if group.get(name)), None)
    if isinstance(optimizer, _DENSE_ONLY) or (is_limited and option):
        raise RuntimeError(
            f"{type(optimizer).__name__}{f' with {option}' if is_limited else ''} cannot use the "
            "gradient of a head with sparse_grad=True. Give the head trainops.SparseSGD or "
            "torch.optim.SparseAdam, or leave out sparse_grad."
        )


def refuse_mixing(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> None:
    if hasattr(optimizer, "consolidate_state_dict"):
        fault = "would copy one rank's classes over those of the others"
    elif isinstance(optimizer, optim.LBFGS) or _mixes_rows(optimizer, group, parameter):
        fault = "sees only this rank's classes, and a class's step depends on the others"
    else:
        return
    raise RuntimeError(
        f"{type(optimizer).__name__} {fault}. Give the head an elementwise optimiser of its own, "
        "such as SGD or Adam."
    )


def _mixes_rows(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> bool:
    """Tries another of its kind on eight rows, of which the last four change between the trials."""
    options = copy.deepcopy({k: v for k, v in group.items() if k not in ("params", "param_names")})
    if options.get("lr") is not None:
        options["lr"] = 0.1  # a warm-up starts at zero
    arguments = options.keys() & inspect.signature(type(optimizer).__init__).parameters.keys()

    def first_rows(factor: float) -> Tensor:
        shape, generator = (4, *[8] * parameter.dim()), torch.Generator().manual_seed(0)
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        values[1:, 4:] *= factor
        values[0, 4:] *= factor**0.5
        weight, *gradients = values.to(parameter.device)
        trial_parameter = nn.Parameter(weight.clone())
        with torch.random.fork_rng([parameter.device] * parameter.is_cuda, device_type="cuda"):
            trial = type(optimizer)([trial_parameter], **{k: options[k] for k in arguments})
            trial.param_groups[0].update(copy.deepcopy(options))
            for trial_parameter.grad in gradients:
                trial.step()
        return trial_parameter.detach()[:4]

    # One that cannot be tried so, as when it wraps another, is left to the checks of each step.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        once, again, other = first_rows(1), first_rows(1), first_rows(100)
        return torch.equal(once, again) and not torch.allclose(once, other, 1e-5, 1e-6)
    return False


@torch.no_grad()
def refuse_copied_weights(rows: Tensor, split: Split) -> None:
    """They may differ by a factor, since an initialiser's scale may depend on the rows' number."""
    if not (count := min(_COMPARED_ROWS, split.num_classes // split.ranks())):
        return
    tolerance = 4 * torch.finfo(rows.dtype).eps
    first = stack_ranks(rows[:count], split.group()).double().cpu().view(split.ranks(), count, -1)
    for one, other in pairwise(first):
        is_varied = (one != (one[0] if count > 1 else one[0, 0])).any() and one.count_nonzero() > 1
        distance = torch.dist(one / one.norm(), other / other.norm())
        if is_varied and distance <= tolerance:
            raise RuntimeError(
                "the ranks' classes have the same weights, as after nn.init under one seed, after "
                "DDP copied them, or when all ranks load one rank's file. Give a head an init=, "
                "seed each rank's own rows differently, and keep them out of DDP."
            )


@torch.no_grad()
def refuse_copied_state(state: Any, parameter: Tensor, split: Split) -> None:
    """Released files of an optimiser do not say whose rows they hold."""
    norms = parameter.new_zeros(1, dtype=torch.float64)
    for _, value in leaves(state):
        if isinstance(value, Tensor) and value.shape == parameter.shape and len(value) > 1:
            rows = torch.linalg.vector_norm(value.to_dense().reshape(len(value), -1), dim=1)
            norms += (rows.double() - rows[0].double()).square().sum().to(norms.device)
    found = stack_ranks(norms, split.group()).flatten().tolist()
    if any(0 != one == other for one, other in pairwise(found)):
        raise RuntimeError(
            "the optimiser has the same state for different ranks' classes, as when all ranks "
            "load one rank's file. Load each rank's own, or resume without the optimiser's state."
        )
