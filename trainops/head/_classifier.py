"""The last layer and its loss, with the classes split between ranks."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..loss import _stages
from ..loss._sharded import (
    as_class_weight,
    as_labels,
    as_rows,
    as_weighted_labels,
    check_floats,
    check_options,
    class_range,
)
from ..runtime import _groups
from ..runtime import _torch_private as private
from ..runtime._dtypes import wide
from ..runtime._groups import position, stack_ranks
from . import _checks, _norms
from ._batches import Batches
from ._capped import CappedLinear
from ._chunks import Projection
from ._custom_margin import CustomMargin
from ._embedding import Lookup
from ._initial import initialise
from ._linear_loss import LinearLoss, Step, join_features
from ._margins import AdaFace, CosineClassifier, Margin
from ._sampling import sample_classes, take_rows
from .shards._drift import blank_report, check_reports
from .shards._holders import show_shards, take_own_rows
from .shards._split import HoldsClasses, Split, Unpicklable
from .shards._watch import watch, watch_later


class ShardedClassifier(nn.Module, _groups.HasGroup, HoldsClasses):
    """A linear or cosine classifier and its cross-entropy. Each rank holds `classes` of it.

    Keep it out of DistributedDataParallel. Every rank must call `forward`, `topk` and `gather`.

    Args:
        bias: adds a bias, to a head without a margin.
        margin: `ArcFace`, `CosFace`, `CombinedMargin`, `AdaFace`, `InsightFaceMargin` or
            `CustomMargin`; None for a linear layer.
        interclass_filtering_threshold: in the loss, a class that is not the sample's label and
            whose cosine is above this counts as cosine 0, with no gradient. 0 filters nothing.
        sub_centres: centres for each class, side by side in its row. The nearest counts.
        soft_cap: logits become soft_cap * tanh(logit / soft_cap).
        class_weight: (num_classes,), the same on every rank.
        reduction: "mean" and "sum" cover all ranks; "none" gives this rank's rows.
        sample_rate: in training, the share of classes that a step uses. It always includes the
            batch's own classes.
        sparse_grad: gives the sampled classes a sparse gradient, for `SparseSGD` or `SparseAdam`.
        max_workspace_bytes: works through the classes in chunks of this size, and recomputes
            them in backward.
        max_batch_size: pads every rank's batch to this size. The ranks then need not exchange
            their sizes, which is the host's one wait in a step.
        init: fills a block of the weight's rows in place, as `nn.init.normal_` does. It must not
            depend on their number. The default is `nn.Linear`'s.
        ignore_index, label_smoothing, z_loss, process_group: as in `sharded_cross_entropy`.
        weight: a parameter of yours with a row for each of this rank's classes, to use as it is.
    """

    _version = 1  # of the state dict. The next is 3, since insightface's head has 2.
    interclass_filtering_threshold = 0.0
    init: Callable[[Tensor], object] | None = None
    sub_centres = 1
    soft_cap: float | None = None
    reduction = "mean"
    # Not a buffer, which DDP would broadcast in each step and from_pretrained would leave empty.
    class_weight: Tensor | None = None
    running_norm: Tensor  # AdaFace's mean and deviation
    _report: Tensor | None = None  # this rank's, for the comparison of the ranks

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        margin: Margin | None = None,
        interclass_filtering_threshold: float = 0.0,
        sub_centres: int = 1,
        soft_cap: float | None = None,
        sample_rate: float = 1.0,
        sparse_grad: bool = False,
        max_workspace_bytes: int | None = None,
        max_batch_size: int | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        class_weight: Tensor | None = None,
        reduction: str = "mean",
        init: Callable[[Tensor], object] | None = None,
        weight: nn.Parameter | None = None,
        process_group: ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_options(num_classes, label_smoothing, z_loss, reduction)
        _checks.check_sizes(
            in_features=in_features,
            sub_centres=sub_centres,
            max_workspace_bytes=max_workspace_bytes,
            max_batch_size=max_batch_size,
        )
        _checks.check_logits(margin, bias, sub_centres, soft_cap)
        _checks.check_filtering(interclass_filtering_threshold, margin)
        _checks.check_sampling(sample_rate, sparse_grad)
        self.in_features = in_features
        self.num_classes = num_classes
        self.margin = margin
        self.interclass_filtering_threshold = interclass_filtering_threshold
        self.sample_rate = sample_rate
        self.sparse_grad = sparse_grad
        self.max_workspace_bytes = max_workspace_bytes
        self.max_batch_size = max_batch_size
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.sub_centres = sub_centres
        self.soft_cap = soft_cap
        self.reduction = reduction
        self.process_group = process_group
        self.classes = class_range(num_classes, *position(self._group.resolve()))
        self.init = init
        shape = len(self.classes), sub_centres * in_features
        if weight is None:
            self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        else:
            _checks.check_tied(weight, shape, init)
            self.weight = weight
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(self.weight.new_zeros(shape[0])) if bias else None
        )
        like = self.weight.new_empty(0, dtype=wide(self.weight.dtype))
        if class_weight is not None:
            class_weight = class_weight.detach().to(like.dtype if like.is_meta else like, copy=True)
            as_class_weight(class_weight, num_classes, class_weight)
        self.class_weight = class_weight
        if isinstance(margin, AdaFace):
            self.register_buffer("running_norm", like.new_tensor(_norms.FIRST))
        if weight is None:
            self.reset_parameters()
        watch(self)

    def reset_parameters(self) -> None:
        """Applies `init`. One `torch.manual_seed` gives one head, however it is split."""
        initialise(self.weight, self.bias, self._split(), self.in_features, self.init)
        if hasattr(self, "running_norm"):
            self.running_norm.copy_(torch.tensor(_norms.FIRST, device="cpu"))

    def forward(
        self,
        features: Tensor,
        target: Tensor,
        target_weight: Tensor | None = None,
        *,
        margin_factor: Tensor | float | None = None,
        return_accuracy: bool = False,
    ) -> Any:
        """The loss over all ranks, from this rank's (..., in_features) and (...) labels.

        Args:
            target_weight: with it, both are (..., k): k weighted labels a row.
            margin_factor: multiplies the margin. One number, or (...) for each sample.
            return_accuracy: returns (loss, the share of all ranks' labels with the top logit).
        """
        arguments = features, target, target_weight, margin_factor, return_accuracy
        if torch.compiler.is_compiling() and not self._compiles(target):
            return self._uncompiled_loss(*arguments)
        return self._checked_loss(*arguments)

    def _checked_loss(self, *arguments: Any) -> Any:
        self._check_ranks()
        return self._loss(*arguments)

    def _check_ranks(self) -> None:
        if len(self.classes) < self.num_classes:
            _refuse_ddp(id(self.weight))
        if not torch.compiler.is_compiling() and position(self._split().group())[1] > 1:
            current = watch(self)
            if self.training and not current.has_compared_weights:
                current.compare_weights(self.weight)

    def _compiles(self, target: Tensor) -> bool:
        is_custom = isinstance(self.margin, CustomMargin)
        return not (is_custom or self._is_sparse()) and self._knows_its_sizes(target)

    def _ceiling(self) -> float | None:
        threshold = self.interclass_filtering_threshold
        return threshold * self.margin.scale if threshold and self.margin is not None else None

    def _is_sparse(self) -> bool:
        return self.training and self.sample_rate < 1 and self.sparse_grad

    def _knows_its_sizes(self, target: Tensor) -> bool:
        """Without asking the GPU or the other ranks."""
        samples = self.training and self.sample_rate < 1
        may_count = samples and self.sample_rate * len(self.classes) < target.numel()
        return self.max_batch_size is not None or not (may_count or self._group.resolve())

    def _loss(
        self,
        features: Tensor,
        target: Tensor,
        target_weight: Tensor | None,
        margin_factor: Tensor | float | None,
        return_accuracy: bool,
    ) -> Any:
        rows, dtype, batches = self._prepare(features)
        labels, label_weights = self._join_labels(features, target, target_weight, batches)
        columns = labels - self.classes.start
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        class_weight, row_weight = self.class_weight, None
        if class_weight is not None:
            class_weight = as_class_weight(class_weight, self.num_classes, weight)
            row_weight = self._split().own_rows(class_weight)
        is_sampled = self.training and self.sample_rate < 1
        if is_sampled or label_weights is not None:
            columns = columns.masked_fill(labels == self.ignore_index, -1)
        if is_sampled:
            may_wait = self.max_batch_size is None
            drawn, columns = sample_classes(columns, len(self.classes), self.sample_rate, may_wait)
            weight = take_rows(weight, drawn, self.sparse_grad)
            bias = None if bias is None else take_rows(bias, drawn, self.sparse_grad)
            row_weight = None if row_weight is None else row_weight[drawn]
        step = Step(
            batches=batches,
            labels=labels,
            columns=columns,
            label_weights=label_weights,
            dtype=dtype,
            margin=self.margin,
            margin_factor=self._join_factor(margin_factor, features, batches),
            quality=self._quality(rows, labels, label_weights, batches),
            sub_centres=self.sub_centres,
            soft_cap=self.soft_cap,
            ceiling=self._ceiling(),
            workspace_bytes=self.max_workspace_bytes,
            num_classes=self.num_classes,
            class_weight=class_weight,
            row_weight=row_weight,
            is_sampled=is_sampled,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            reduction=self.reduction,
            wants_accuracy=return_accuracy,
            has_backward=torch.is_grad_enabled(),
        )
        loss, accuracy = LinearLoss.apply(rows, weight, bias, step)
        loss = loss.view(features.shape[:-1]) if self.reduction == "none" else loss
        return (loss, accuracy) if return_accuracy else loss

    _uncompiled_loss = torch.compiler.disable(
        _checked_loss,
        reason="to compile, the head needs a max_batch_size on several ranks or with sampling, "
        "and no sparse_grad or CustomMargin.",
    )

    def _join_labels(
        self, features: Tensor, target: Tensor, weights: Tensor | None, batches: Batches
    ) -> tuple[Tensor, Tensor | None]:
        if weights is None:
            return self._join_with_report(as_labels(target, features, "features"), batches), None
        labels, weights = as_weighted_labels(target, weights, features, "features")
        weights = batches.join(weights.to(wide(self.weight.dtype))).T.contiguous()
        return self._join_with_report(labels, batches).T.contiguous().view(-1), weights

    def _join_with_report(self, labels: Tensor, batches: Batches) -> Tensor:
        if batches.ranks == 1:
            return batches.join(labels, self.ignore_index)
        own = self._report
        if own is None or own.device != labels.device:  # in a compiled call, until the next step
            own = blank_report(labels.device)
        labels, reports = batches.join_with(labels, self.ignore_index, own.view(torch.int64))
        check_reports(reports.view(torch.float64), own)
        return labels

    def _join_factor(
        self, factor: Tensor | float | None, features: Tensor, batches: Batches
    ) -> Tensor | float:
        if factor is None:
            return 1.0
        _checks.check_margin_factor(factor, self.margin, features)
        if not isinstance(factor, Tensor):
            return factor
        factor = factor.detach().to(features.device, wide(self.weight.dtype))
        return batches.join(factor.reshape(-1)) if factor.dim() else factor

    def _quality(
        self, rows: Tensor, labels: Tensor, label_weights: Tensor | None, batches: Batches
    ) -> Tensor | None:
        if not isinstance(self.margin, AdaFace):
            return None
        if not hasattr(self, "running_norm"):
            raise ValueError("AdaFace needs running norms. Give it to the head's constructor.")
        counted = labels != self.ignore_index
        if label_weights is not None:
            counted = counted.view(label_weights.shape).any(0)
        return _norms.quality(self.margin, rows, counted, self.running_norm, batches, self.training)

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
        joined = join_features(rows, self.margin, dtype, batches)
        options = self.margin is not None, self.sub_centres, self.soft_cap
        projection = Projection(joined, self.weight, self.bias, *options)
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
        if self.soft_cap is not None:
            whole = CappedLinear(*shape, self.soft_cap, self.bias is not None, "meta", dtype)
        elif self.margin is None:
            whole = nn.Linear(*shape, bias=self.bias is not None, device="meta", dtype=dtype)
        else:
            whole = CosineClassifier(
                *shape, self.margin.scale, sub_centres=self.sub_centres, device="meta", dtype=dtype
            )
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
            watch(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """These two follow the weight, but not into a half type, where an average stalls."""
        before = {name: getattr(self, name, None) for name in ("class_weight", "running_norm")}
        super()._apply(fn, recurse)
        for name, tensor in before.items():
            if tensor is not None and not tensor.is_meta and not self.weight.is_meta:
                setattr(self, name, tensor.to(self.weight.device, wide(self.weight.dtype)))
        if self._report is not None:
            watch(self)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and hasattr(value, "device_mesh") and not self._split().is_whole:
            raise TypeError(
                "FSDP would mix the rows of different classes. Shard only the backbone, or call "
                "fully_shard(model, ignored_params=set(head.parameters()))."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        split = self._split()
        return super().__getstate__() | {"_report": None if split.is_whole else Unpicklable(split)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_report": None})
        watch_later(self, self._split())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        show_shards(self, destination, prefix, private.state_dict_metadata(destination, prefix))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        version = local_metadata.get("version", 1)
        is_from_insightface = version == 2 and "classes" not in local_metadata
        if version > self._version and not is_from_insightface:
            raise ValueError("this head was saved by a newer trainops. Upgrade to load it.")
        take_own_rows(self, state_dict, prefix, local_metadata)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


@torch.compiler.assume_constant_result
def _refuse_ddp(weight_id: int) -> None:
    if any(id(parameter) == weight_id for parameter in private.parameters_of_running_ddp()):
        raise RuntimeError(
            "DistributedDataParallel would average the gradients of different classes. "
            "Wrap only the backbone, or call trainops.exclude_from_ddp(model) before wrapping."
        )


def _best(k: int, scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    # Stable, so that a masked class still comes before the padding of a later shard.
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    return scores.gather(1, order), classes.gather(1, order)


def heads_of(model: nn.Module) -> list[ShardedClassifier]:
    return [module for module in model.modules() if isinstance(module, ShardedClassifier)]
