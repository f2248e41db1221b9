"""Ranks at different layers get an error that names them, whoever calls the layers."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.ranks import RankError, Ranks
from trainops import SyncBN, convert_sync_batchnorm

pytestmark = pytest.mark.slow


def block():
    return nn.Sequential(nn.Linear(3, 3), SyncBN(3), nn.ReLU(), SyncBN(3))


def compiled(module):
    return torch.compile(module, fullgraph=True, backend="aot_eager")


def part_ways(kind, device):
    rank, x, options = dist.get_rank(), torch.randn(4, 3, device=device), {}
    torch.compiler.reset()
    if kind == "bare":
        choices = [SyncBN(3), SyncBN(3)]
    elif kind == "two models":
        choices = [block(), block()]
    elif kind == "clones":
        choices = copy.deepcopy(nn.ModuleList([first := block(), copy.deepcopy(first)]))
        del first
    elif kind.endswith("blocks"):
        choices = nn.ModuleList([block(), block()])
    else:
        choices = convert_sync_batchnorm(nn.ModuleList([nn.BatchNorm1d(3), nn.BatchNorm1d(3)]))
        options = {"mask": torch.ones(4, dtype=torch.bool, device=device)} if "mask" in kind else {}
    runs = [
        compiled(each.to(device)) if "compiled" in kind else each.to(device) for each in choices
    ]
    if kind == "compiled blocks":  # so that one graph serves both
        for run in runs:
            run(x)
    runs[rank](x, **options).tolist()


NAMES = {
    "listed": ("0", "1"),
    "bare": ("number 1", "number 2"),
    "two models": ("1", "1 of model 2"),
    "blocks": ("0.1", "1.1"),
    "clones": ("0.1", "1.1"),
    "compiled": ("0", "1"),
    "compiled with a mask": ("0", "1"),
    "compiled blocks": ("0.1", "1.1"),
}


def expect_names(kind):
    message = "rank 0 is in '{}'; rank 1 is in '{}'.*LayerDrop, the ranks must draw alike"
    with pytest.raises(RuntimeError, match=message.format(*NAMES[kind])):
        part_ways(kind, "cpu")


@pytest.mark.parametrize("kind", NAMES)
def test_different_layers_are_named(ranks, kind):
    ranks(2).run(expect_names, kind)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["listed", "compiled blocks", "compiled with a mask"])
def test_on_a_gpu_it_is_a_device_assertion(kind, tmp_path):
    with pytest.raises(RankError):
        Ranks(2, "nccl", log=tmp_path / "log").run(part_ways, kind, "cuda")
    names = "|".join(NAMES[kind])
    assert re.search(f"this rank is in SyncBN layer '({names})'", (tmp_path / "log").read_text())


def assert_synchronised(model, device, run=None):
    x = torch.randn(2, 4, 3, device=device)
    linear, layer = model[:2]
    (run or model)(x[dist.get_rank()])
    expected = 0.1 * (x.double() @ linear.weight.double().T + linear.bias).mean((0, 1))
    torch.testing.assert_close(layer.running_mean, expected.float())


def with_more_on_one_rank(device):
    is_first, kept = dist.get_rank() == 0, []
    if is_first:
        with torch.random.fork_rng([]):
            block()  # as for a summary
    for _ in range(2):  # as in cross-validation
        owner = nn.ModuleDict({"net": (model := block().to(device))})
        if is_first:
            owner["average"] = copy.deepcopy(model).requires_grad_(False)
            with torch.random.fork_rng([]):
                kept.append(block())  # for evaluation
        assert_synchronised(model, device)
        kept += [copy.deepcopy(model)] * is_first  # the best so far
    model = block().to(device)
    assert_synchronised(model, device, compiled(model) if is_first else model)


def test_what_only_one_rank_has_raises_no_false_alarm(ranks_on_device, device):
    ranks_on_device(2).run(with_more_on_one_rank, device)


def block_by_block(device):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model = nn.Sequential(*(block() for _ in range(12))).to(device)
    for each in model:
        each.compile(fullgraph=True, backend=backend)
    model(torch.randn(4, 3, device=device, requires_grad=True))
    assert len(graphs) == 1


def test_blocks_that_are_alike_share_one_compiled_graph(ranks_on_device, device):
    ranks_on_device(2).run(block_by_block, device)
