"""CUDA graphs for a CPU. A graph is a list of ops on fixed tensors, and recording changes nothing.

All that a recording makes holds NaN until it is replayed, and again once another in its lane is.
"""

import contextlib
import zlib
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trainops.replay import _lanes

aten = torch.ops.aten
BLANK = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.empty_permuted}
WAITS = {aten._local_scalar_dense, aten.nonzero, aten._linalg_check_errors}
COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def memory(tensor):
    return tensor.untyped_storage()._cdata


def spoil(storages):
    for storage in storages:
        storage.fill_(255)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.made, self.found = [], {}, {}

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "_trainops_passes":  # its kernels and its exchange are separate
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if "sparse_coo" in str(op) or any(x.is_sparse for x in tensors_in(args)):
            return op(*args, **kwargs)  # these only join and part indices and values
        if op.namespace == "c10d" or op.overloadpacket in WAITS:
            raise RuntimeError(f"{op} is not permitted when stream is capturing")
        given = {memory(tensor): tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        for key, storage in given.items():
            if key not in self.made and key not in self.found:
                self.found[key] = storage, storage.clone()
        with mock.patch("torch._assert_async"):  # the values mean nothing yet
            result = None if op.overloadpacket is aten._assert_async else op(*args, **kwargs)
        fresh = [memory(tensor) not in given for tensor in tensors_in(result)]
        for tensor, is_fresh in zip(tensors_in(result), fresh, strict=True):
            if is_fresh:
                self.made[memory(tensor)] = tensor.untyped_storage()
                if op.overloadpacket in BLANK:
                    tensor.untyped_storage().fill_(0)
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        if op.overloadpacket in BLANK:  # as under deterministic algorithms
            self.ops.append((spoil, ([result.untyped_storage()],), {}, None, []))
        elif any(fresh) or not is_view:
            self.ops.append(
                (op, *pytree.tree_map_only(torch.Tensor, pinned, (args, kwargs, result)), fresh)
            )
        return result


def pinned(tensor):
    """The address and layout that it has now."""
    with torch.utils._python_dispatch._disable_current_modes(), torch.no_grad():
        storage, layout = tensor.untyped_storage(), (tensor.shape, tensor.stride())
        return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), *layout)


@torch.library.custom_op("stand_in::checksums", mutates_args=())
def checksums(tensors: list[torch.Tensor]) -> torch.Tensor:
    flat = (tensor.clone(memory_format=torch.contiguous_format).view(-1) for tensor in tensors)
    return torch.tensor([zlib.crc32(each.view(torch.uint8).numpy()) for each in flat])


class StandIn(_lanes.Lane):
    generator = torch.default_generator

    def __init__(self, device):
        super().__init__(device)
        self.recorder = self.last = None

    @staticmethod
    def stream_of(device):
        return 0

    @contextlib.contextmanager
    def capturing(self):
        self.recorder, state = Recorder(), torch.get_rng_state()
        try:
            with self.recorder:
                yield
        finally:
            torch.set_rng_state(state)
            for storage, before in self.recorder.found.values():
                storage.copy_(before)
            spoil(self.recorder.made.values())
            self.recorder.found = {}

    def cut(self):
        recorder, ops, self.recorder.ops = self.recorder, self.recorder.ops, []

        @torch.no_grad()
        @torch.autocast("cpu", enabled=False)
        def replay():
            if self.last not in (None, recorder):
                spoil(self.last.made.values())
            self.last = recorder
            for op, args, kwargs, result, fresh in ops:
                results = zip(
                    tensors_in(result), tensors_in(op(*args, **kwargs)), fresh, strict=True
                )
                for target, value, is_fresh in results:
                    if is_fresh:
                        target.copy_(value)

        return replay if ops else None

    def borrowed(self, tensor):
        return pinned(tensor)

    def digests(self, tensors):
        return checksums([tensor.detach() for tensor in tensors])


@contextlib.contextmanager
def replaying_on_the_cpu():
    with mock.patch.dict(_lanes.LANES, cpu=StandIn):
        yield
