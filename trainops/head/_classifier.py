"""The last layer and its loss, with the classes split between ranks."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..loss import _stages
from ..loss._sharded import as_labels, as_rows, check_floats, check_options, class_range
from ..runtime import _groups
from ..runtime import _torch_private as private
from ..runtime._callers import callers
from ..runtime._groups import position, stack_ranks
from ._batches import Batches
from ._chunks import Projection
from ._embedding import Lookup
from ._initial import initialise
from ._linear_loss import LinearLoss, Step
from ._margins import CosineClassifier, Margin
from ._sampling import sample_classes, take_rows
from .shards._holders import HoldsClasses, show_shards, take_own_rows
from .shards._split import Split
from .shards._watch import keep_watching, watch


class ShardedClassifier(nn.Module, _groups.HasGroup, HoldsClasses):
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
        init: fills a block of the weight's rows in place, as `nn.init.normal_` does.
        weight: a parameter of yours with a row for each of this rank's classes, to use as it is.
    """

    _version = 1  # of the state dict
    init: Callable[[Tensor], object] | None = None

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
        init: Callable[[Tensor], object] | None = None,
        weight: nn.Parameter | None = None,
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
        self.init = init
        shape = len(self.classes), in_features
        if weight is None:
            self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        else:
            _check_tied(weight, shape, init)
            self.weight = weight
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_zeros(shape[0])) if bias else None
        )
        if weight is None:
            self.reset_parameters()
        watch(self, self._split(), self._sharded_names())

    def reset_parameters(self) -> None:
        """Applies `init`. One `torch.manual_seed` gives one head, however it is split."""
        initialise(self.weight, self.bias, self._split(), self.in_features, self.init)

    @torch.compiler.disable
    def forward(self, features: Tensor, target: Tensor) -> Tensor:
        """The mean loss over all ranks, from this rank's (..., in_features) and (...) labels."""
        self._refuse_ddp()
        rows, dtype, batches = self._prepare(features)
        keep_watching(self, self.weight, self._split, self._sharded_names)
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

    def embed(self, tokens: Tensor) -> Tensor:
        """The weight's rows for this rank's (...) tokens: an embedding that is tied to the head."""
        if tokens.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"tokens must be int32 or int64, not {tokens.dtype}.")
        own = tokens.reshape(-1).long()
        batches = Batches.agree(own, self._split().group(), self.max_batch_size)
        rows = Lookup.apply(self.weight, own, batches, self.classes.start, self.num_classes)
        return rows.view(*tokens.shape, rows.shape[1])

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
        shape, dtype = (self.in_features, self.num_classes), self.weight.dtype
        whole: nn.Linear | CosineClassifier
        if self.margin is None:
            whole = nn.Linear(*shape, bias=self.bias is not None, device="meta", dtype=dtype)
        else:
            whole = CosineClassifier(*shape, self.margin.scale, device="meta", dtype=dtype)
        whole.to_empty(device=self.weight.device if device is None else device)
        for name, own in self.named_parameters():
            self._split().gather(own, whole.get_parameter(name))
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
        return rows, dtype, Batches.agree(rows, self._split().group(), self.max_batch_size)

    def _split(self) -> Split:
        return Split(self.classes, self.num_classes, self._group)

    def _sharded_names(self) -> tuple[str, ...]:
        return ("weight",) if self.bias is None else ("weight", "bias")

    def _take_own_classes(self) -> None:
        """Splits a head that was made before the process group. Its parameters stay the same."""
        if len(self.classes) == self.num_classes:
            self.classes = class_range(self.num_classes, *position(self._group.resolve()))
            for parameter in self.parameters():
                if len(parameter) != len(self.classes):
                    parameter.grad = None
                    parameter.data = self._split().own_rows(parameter.data).clone()
            watch(self, self._split(), self._sharded_names())

    def _refuse_ddp(self) -> None:
        managed = private.parameters_of_running_ddp()
        if len(self.classes) < self.num_classes and any(p is self.weight for p in managed):
            raise RuntimeError(
                "DistributedDataParallel would average the gradients of different classes. "
                "Wrap only the backbone, or call trainops.exclude_from_ddp(model) before wrapping."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and hasattr(value, "device_mesh") and not self._split().is_whole:
            raise TypeError(
                "FSDP would mix the rows of different classes. Shard only the backbone, or call "
                "fully_shard(model, ignored_params=set(head.parameters()))."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        if any(name == "torch.serialization" for name, _ in callers()):  # a copy is no save
            self._split().note_save(self.weight.device)
        return super().__getstate__()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        show_shards(self, destination, prefix, private.state_dict_metadata(destination, prefix))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        if local_metadata.get("version", 1) > self._version:
            raise ValueError("this head was saved by a newer trainops. Upgrade to load it.")
        take_own_rows(self, state_dict, prefix, local_metadata)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


def _check_tied(weight: nn.Parameter, shape: tuple[int, int], init: object) -> None:
    if not isinstance(weight, nn.Parameter):
        raise TypeError(f"weight must be an nn.Parameter, not a {type(weight).__name__}.")
    if weight.shape != shape:
        raise ValueError(
            f"weight must have a row for each of this rank's classes, {shape}, but is "
            f"{tuple(weight.shape)}. See class_range; to copy a whole weight, use load_classes."
        )
    if init is not None:
        raise ValueError("a weight of yours is used as it is. Leave out init.")


def _best(k: int, scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    # Stable, so that a masked class still comes before the padding of a later shard.
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    return scores.gather(1, order), classes.gather(1, order)


def heads_of(model: nn.Module) -> list[ShardedClassifier]:
    return [module for module in model.modules() if isinstance(module, ShardedClassifier)]
