"""A block's mask under the ways to run a model."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import trainops
from tests.trainops.replay.stand_in import replaying_on_the_cpu
from trainops import masked

from .reference import Batch, assert_same_training, check_step, pair, speech


@pytest.mark.slow
def test_a_fused_model_stays_one_graph_for_all_lengths(device):
    model, plain = pair(speech()[:2], device, fuse=True)
    for length in 20, 20, 23, 30, 37:
        check_step(model, plain, Batch([length, 9, 14], device))
    report = trainops.fusion_report(model)
    assert not report.breaks and "it has a mask" in report.layers["0.1"].reason
    assert sum(model._trainops_tracer.traces.values()) == 2
    x = torch.randn(2, 2, 20).to(device, torch.float64)
    assert_close(model(x), plain(x))
    assert trainops.fusion_report(model).layers["0.1"].fused == "relu"


def captured(device, process_group=None):
    model, plain = pair(speech()[:1], device, fuse=True, process_group=process_group)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = trainops.capture_step(
        lambda b: check_step(model, plain, b), model, optimizer, strict=True
    )
    with replaying_on_the_cpu():
        for shortest in range(8, 15):
            step(Batch([20, shortest, 23 - shortest, 17], device))
    assert step.stats.replays >= 4 and step.stats.captures == 1


@pytest.mark.slow
def test_each_replay_takes_its_own_mask(device):
    captured(device)


def on_ranks(device):
    model, plain = pair(speech(), device)
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped.register_comm_hook(None, noop_hook)
    check_step(wrapped, plain, Batch([20, 9, 14], device, 20 + 5 * dist.get_rank()))
    captured(device, dist.group.WORLD)


@pytest.mark.slow
def test_on_ranks(ranks_on_device, device):
    ranks_on_device(2).run(on_ranks, device)


@pytest.mark.slow
def test_a_graph_that_was_compiled_before_the_first_block_is_not_used(device):
    torch.compiler.reset()
    model, plain = pair(speech()[0], device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    first = torch.compile(model[:1], backend=backend, fullgraph=True)  # no SyncBN in it
    rest = torch.compile(model[1:], backend=backend, fullgraph=True)
    first(Batch([20, 20], device).x)
    for lengths in [20, 9], [13, 20]:
        check_step(model, plain, Batch(lengths, device), lambda x: rest(first(x)))


def checkpointed(parts, *kinds):
    """Each part inside a checkpoint of each kind, the outermost first."""

    def run(x, part, kinds):
        if not kinds:
            return part(x)
        return checkpoint(run, x, part, kinds[1:], use_reentrant=kinds[0])

    def call(x):
        for part in parts:
            x = run(x, part, kinds)
        return x

    return call


def two_blocks_and_a_plain_call(model, plain, call, device):
    """One backward serves all three, inside a block that is none of theirs."""
    batches, losses = [Batch(each, device) for each in ([20, 9], [20, 20], [12, 20])], []
    for batch in batches:
        with masked(model, batch.mask) if not batch.mask.all() else torch.enable_grad():
            y = call(batch.x)
        losses.append(batch.losses(y, plain))
        batch.mask.fill_(False)  # as a loader that uses its memory again
    with masked(model, batches[0].mask):
        for each in zip(*losses, strict=True):
            sum(each).backward()
    assert_same_training(model, plain)


@pytest.mark.parametrize(
    "kinds", [[False], [True], [True, True], [True, False], [False, False]], ids=str
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_checkpoint_repeats_each_call_with_its_mask(device, kinds):
    model, plain = pair(speech(), device)
    two_blocks_and_a_plain_call(model, plain, checkpointed(model, *kinds), device)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fused", "compiled", "checkpoint in the graph"])
def test_checkpoints_and_graphs(device, way):
    torch.compiler.reset()
    model, plain = pair(speech()[::2], device, fuse=way == "fused")
    options = {"backend": "aot_eager", "fullgraph": True}
    if way == "checkpoint in the graph":
        last = torch.compile(checkpointed(model[1:], False), **options)
    else:
        last = torch.compile(model[1], **options) if way == "compiled" else model[1]
        last = checkpointed([last], way == "compiled")
    two_blocks_and_a_plain_call(model, plain, lambda x: last(model[0](x)), device)


def test_a_model_that_is_made_for_one_block_keeps_its_mask_for_backward(device):
    model, plain = pair(speech(), device)
    batch = Batch([20, 9], device)
    with masked(model[:], batch.mask):
        y = checkpointed(model, True)(batch.x)
    for loss in batch.losses(y, plain):
        loss.backward()
    assert_same_training(model, plain)


class MasksItself(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, mask):
        with masked(self.inner, mask):
            return checkpointed(self.inner, True)(x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("fuse", [False, True])
def test_a_block_inside_a_checkpointed_forward(device, fuse):
    model, plain = pair(MasksItself(speech()[0]), device, fuse=fuse)
    batch = Batch([20, 9], device)
    for loss in batch.losses(checkpoint(model, batch.x, batch.mask, use_reentrant=True), plain):
        loss.backward()
    assert_same_training(model, plain)


def test_a_mask_that_is_no_longer_kept_is_an_error():
    layer = trainops.SyncBN(2).double()
    batch, large = Batch([20, 9], "cpu"), torch.ones(3 << 20, dtype=torch.bool)
    with masked(layer, batch.mask):
        y = checkpoint(layer, batch.x, use_reentrant=True)
    for _ in range(16):
        with masked(layer, large):
            layer.weight.sum()
    with pytest.raises(RuntimeError, match="within 16 blocks"):
        y.sum().backward()


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_in_no_block_and_has_its_own_weights(device, duplicate):
    model, plain = pair(speech(), device)
    batch, x = Batch([20, 9], device), torch.randn(2, 2, 20).to(device, torch.float64)
    with masked(model, batch.mask):
        other = duplicate(model)
        nn.init.zeros_(model[0][0].weight)
        assert_close(other(x), plain(x))
    check_step(other, plain, batch)
    trainops.revert_sync_batchnorm(other)
    assert b"trainops" not in pickle.dumps(other)


def test_an_error_ends_the_block(device):
    model, plain = pair(speech(), device)
    with pytest.raises(ZeroDivisionError), masked(model, Batch([20, 9], device).mask):
        raise ZeroDivisionError
    x = torch.randn(2, 2, 20).to(device, torch.float64)
    assert_close(model(x), plain(x))
