"""The last layer and its loss, with the classes split between ranks."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..loss import _stages
from ..loss._sharded import as_labels, as_rows, check_floats, check_options, class_range
from ..runtime import _groups
from ..runtime import _torch_private as private
from ..runtime._groups import position, stack_ranks
from ._batches import Batches
from ._chunks import Projection
from ._linear_loss import LinearLoss, Step
from ._margins import CosineClassifier, Margin
from ._sampling import sample_classes, take_rows
from ._shard import Shard, unwrap

# Initial weights are drawn in blocks of about this many values, each from its own seed.
_BLOCK_ELEMENTS = 1 << 22


class ShardedClassifier(nn.Module, _groups.HasGroup):
    """A linear or cosine classifier and its cross-entropy. Each rank holds `classes` of it.

    Keep it out of DistributedDataParallel. Every rank must call `forward`, `topk` and `gather`.

    Args:
        margin: `ArcFace` or `CosFace`; None for a plain linear layer.
        sample_rate: in training, the share of classes that a step uses. It always includes the
            batch's own classes.
        sparse_grad: gives the sampled classes a sparse gradient, for `SparseSGD` or `SparseAdam`.
        max_workspace_bytes: works through the classes in chunks of this size, and recomputes
            them in backward.
        max_batch_size: pads every rank's batch to this size. The ranks then need not exchange
            their sizes, which is the host's one wait in a step.
    """

    _version = 1  # of the state dict

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        margin: Margin | None = None,
        sample_rate: float = 1.0,
        sparse_grad: bool = False,
        max_workspace_bytes: int | None = None,
        max_batch_size: int | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        process_group: ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_options(num_classes, label_smoothing, z_loss, "mean")
        for name, size in [
            ("in_features", in_features),
            ("max_workspace_bytes", max_workspace_bytes),
            ("max_batch_size", max_batch_size),
        ]:
            if size is not None and not (isinstance(size, int) and size > 0):
                raise ValueError(f"{name} must be a positive integer, not {size!r}.")
        if not isinstance(margin, Margin | None):
            raise TypeError(f"margin must be ArcFace(...), CosFace(...) or None, not {margin!r}.")
        if bias and margin is not None:
            raise ValueError("a head with a margin compares angles, and takes no bias.")
        if not 0 < sample_rate <= 1:
            raise ValueError(f"sample_rate must be above 0 and at most 1, not {sample_rate}.")
        if sparse_grad and sample_rate == 1:
            raise ValueError("sparse_grad needs a sample_rate below 1.")
        self.in_features = in_features
        self.num_classes = num_classes
        self.margin = margin
        self.sample_rate = sample_rate
        self.sparse_grad = sparse_grad
        self.max_workspace_bytes = max_workspace_bytes
        self.max_batch_size = max_batch_size
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.process_group = process_group
        self.classes = class_range(num_classes, *position(self._group.resolve()))
        weight = torch.empty(len(self.classes), in_features, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(len(weight))) if bias else None
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """nn.Linear's distribution. One `torch.manual_seed` gives one head, however it is split."""
        if self.weight.is_meta:
            return
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        generator, bound = torch.Generator(self.weight.device), self.in_features**-0.5
        step = math.ceil(_BLOCK_ELEMENTS / self.in_features)
        start, stop = self.classes.start, self.classes.stop
        for first in range(start - start % step, stop, step):
            generator.manual_seed(seed + first)
            low, high = max(first, start), min(first + step, stop)
            for parameter in self.parameters():
                shape = (min(step, self.num_classes - first), *parameter.shape[1:])
                block = parameter.new_empty(shape).uniform_(-bound, bound, generator=generator)
                parameter[low - start : high - start] = block[low - first : high - first]

    @torch.compiler.disable
    def forward(self, features: Tensor, target: Tensor) -> Tensor:
        """The mean loss over all ranks, from this rank's (..., in_features) and (...) labels."""
        self._refuse_ddp()
        rows, dtype, batches = self._prepare(features)
        labels = batches.join(as_labels(target, features, "features"), self.ignore_index)
        columns = labels - self.classes.start
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        if self.training and self.sample_rate < 1:
            columns.masked_fill_(labels == self.ignore_index, -1)
            drawn, columns = sample_classes(columns, len(self.classes), self.sample_rate)
            weight = take_rows(weight, drawn, self.sparse_grad)
            bias = None if bias is None else take_rows(bias, drawn, self.sparse_grad)
        step = Step(
            batches=batches,
            target=labels,
            columns=columns,
            dtype=dtype,
            margin=self.margin,
            workspace_bytes=self.max_workspace_bytes,
            num_classes=self.num_classes,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
        )
        return LinearLoss.apply(rows, weight, bias, step)

    @torch.compiler.disable
    @torch.no_grad()
    def topk(self, features: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """The k highest logits, without margin, of this rank's features, and their classes."""
        if not 1 <= k <= self.num_classes:
            raise ValueError(f"k must be between 1 and {self.num_classes}, not {k}.")
        rows, dtype, batches = self._prepare(features)
        projection = Projection.of(rows, self.weight, self.bias, self.margin, dtype, batches)
        best = projection.features[:, :0], projection.features[:, :0].long()
        for chunk in projection.chunks(self.max_workspace_bytes):
            scores, columns = projection.logits(chunk)[0].topk(min(k, chunk.stop - chunk.start))
            found = scores, columns + self.classes.start + chunk.start
            best = _best(k, *(torch.cat(pair, 1) for pair in zip(best, found, strict=True)))

        def candidates(local: Tensor, padding: float) -> Tensor:
            shards = stack_ranks(
                F.pad(local, (0, k - local.shape[1]), value=padding), batches.group
            )
            return shards[:, batches.own_rows()].transpose(0, 1).flatten(1)

        scores, classes = _best(k, candidates(best[0], -math.inf), candidates(best[1], -1))
        return scores.view(*features.shape[:-1], k), classes.view(*features.shape[:-1], k)

    @torch.no_grad()
    def gather(self, device: torch.device | str | None = None) -> nn.Linear | CosineClassifier:
        """A copy of the whole classifier, on every rank, as a module that returns logits.

        With `device="cpu"`, a GPU holds just one more shard at a time.
        """
        group = self._checked_group()
        rank, size = position(group)
        shape, dtype = (self.in_features, self.num_classes), self.weight.dtype
        whole: nn.Linear | CosineClassifier
        if self.margin is None:
            whole = nn.Linear(*shape, bias=self.bias is not None, device="meta", dtype=dtype)
        else:
            whole = CosineClassifier(*shape, self.margin.scale, device="meta", dtype=dtype)
        whole.to_empty(device=self.weight.device if device is None else device)
        for name, own in self.named_parameters():
            for source in range(min(size, self.num_classes)):
                classes = class_range(self.num_classes, source, size)
                shard = own if source == rank else own.new_empty((len(classes), *own.shape[1:]))
                if group is not None:
                    dist.broadcast(shard.detach(), group=group, group_src=source)
                whole.get_parameter(name)[classes.start : classes.stop] = shard
        return whole.eval()

    def extra_repr(self) -> str:
        return (
            f"{self.in_features}, {self.num_classes}, classes={self.classes}, "
            f"bias={self.bias is not None}, margin={self.margin}, sample_rate={self.sample_rate}"
        )

    def _prepare(self, features: Tensor) -> tuple[Tensor, torch.dtype, Batches]:
        """The rows to multiply, the dtype to do it in, and their place in the joined batch."""
        check_floats("features", features)
        if features.shape[-1] != self.in_features:
            raise ValueError(
                f"features must have shape (..., {self.in_features}), not {tuple(features.shape)}."
            )
        if features.device != self.weight.device:
            raise ValueError(
                f"features are on {features.device}, but the head is on {self.weight.device}."
            )
        dtype = self.weight.dtype
        if torch.is_autocast_enabled(features.device.type) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(features.device.type)
        elif features.dtype != dtype:
            raise TypeError(
                f"features are {features.dtype}, but the head is {dtype}. "
                "Convert one of them, or call the head under autocast."
            )
        _stages.load_kernels(features)
        rows = as_rows(features)
        return rows, dtype, Batches.agree(rows, self._checked_group(), self.max_batch_size)

    def _checked_group(self) -> ProcessGroup | None:
        group = self._group.resolve()
        rank, size = position(group)
        if self.classes != (expected := class_range(self.num_classes, rank, size)):
            raise RuntimeError(
                f"this head holds classes {self.classes}, but rank {rank} of {size} needs "
                f"{expected}. Create it after init_process_group, and use load_checkpoint to "
                "change the number of ranks."
            )
        return group

    def _refuse_ddp(self) -> None:
        managed = private.parameters_of_running_ddp()
        if len(self.classes) < self.num_classes and any(p is self.weight for p in managed):
            raise RuntimeError(
                "DistributedDataParallel would average the gradients of different classes. "
                "Wrap only the backbone, or call trainops.exclude_from_ddp(model) before wrapping."
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        private.state_dict_metadata(destination, prefix)["classes"] = self._extent()
        if not keep_vars:
            for name, parameter in self.named_parameters():
                shard = Shard.of(parameter.detach(), self.classes.start, self.num_classes)
                destination[prefix + name] = shard

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Takes this rank's own shard, or its rows of a whole classifier."""
        if local_metadata.get("version", 1) > self._version:
            raise ValueError("this head was saved by a newer trainops. Upgrade to load it.")
        for key in state_dict.keys() & {prefix + name for name, _ in self.named_parameters()}:
            value = state_dict[key]
            state_dict[key] = rows = unwrap(value)
            if isinstance(value, Shard):
                saved = (value.class_start, value.class_start + len(rows), len(value))
            else:
                saved = tuple(local_metadata.get("classes", self._extent()))
            if saved[2] == self.num_classes == len(rows):
                state_dict[key] = rows[self.classes.start : self.classes.stop]
            elif saved != self._extent():
                raise ValueError(
                    f"{key} holds classes {range(*saved[:2])} of {saved[2]}, but this rank needs "
                    f"{self.classes} of {self.num_classes}. A state dict has one rank's classes: "
                    "use trainops.save_checkpoint and load_checkpoint to move between ranks."
                )
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def _extent(self) -> tuple[int, int, int]:
        return self.classes.start, self.classes.stop, self.num_classes


def _best(k: int, scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    # Stable, so that a masked class still comes before the padding of a later shard.
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    return scores.gather(1, order), classes.gather(1, order)


def heads_of(model: nn.Module) -> list[ShardedClassifier]:
    return [module for module in model.modules() if isinstance(module, ShardedClassifier)]
