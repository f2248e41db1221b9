"""The mailboxes between ranks that are streams of one process, which one GPU runs side by side."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from tests.ranks import RankError, Ranks
from tests.trainops.batchnorm.reference import assert_near, lay_out
from trainops.batchnorm.paths._native import native_op
from trainops.batchnorm.stages._activations import RELU
from trainops.runtime import _extension

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    """Its own, for the setting below, and since an assertion spoils the CUDA context."""
    pool = Ranks(1, log=tmp_path_factory.mktemp("streams") / "log")
    yield pool
    pool.close()


def open_ranks(size, seconds=20):
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # or streams share queues, and so take turns
    assert torch.zeros(1, device="cuda").is_cuda and _extension.available("batchnorm")
    handles = native_op("open_between_streams")(size)
    for handle in handles:
        native_op("limit_waits")(handle, seconds)
    return handles, [torch.cuda.Stream() for _ in handles]


def captured(size, work, seconds=20):
    """A replay of `work(rank, handle)` for each rank. Loading a kernel would wait for the GPU."""
    handles, streams = open_ranks(size, seconds)
    graphs = [torch.cuda.CUDAGraph() for _ in handles]
    for rank, (graph, stream) in enumerate(zip(graphs, streams, strict=True)):
        with torch.cuda.graph(graph, stream=stream):
            work(rank, handles[rank])

    def replay(ranks=range(size)):
        for rank in ranks:
            with torch.cuda.stream(streams[rank]):
                graphs[rank].replay()

    return replay


def _counting(size, replays, length=250):
    """Each exchange adds the ranks' steps to a total, so one stale or torn message stays in it."""
    open_ranks(1)
    draws, weights = random.Random(size), [size, *[-1] * (size - 1)]
    steps = torch.randint(1, 1000, (size, 1 + 2 * 300), device="cuda").double()
    totals = torch.zeros_like(steps)

    def work(rank, handle):
        total = totals[rank]
        for _ in range(length):
            if draws.random() < 0.03:
                torch.cuda._sleep(draws.randrange(40_000))
            total = native_op("share")(steps[rank].add(total, alpha=weights[rank]), handle, True)
        totals[rank] = total

    replay = captured(size, work)
    for _ in range(replays):
        replay(draws.sample(range(size), size))
    torch.cuda.synchronize()
    assert torch.equal(totals, (replays * length * steps.sum(0)).expand_as(totals))


@pytest.mark.parametrize(("size", "replays"), [(2, 2000), (5, 1000), (8, 1001), (11, 20)])
def test_over_a_million_replayed_exchanges_in_all(process, size, replays):
    process.run(_counting, size, replays)


def _layers(channels, dtype, layouts):
    size = len(layouts)
    open_ranks(1)
    batches = [0, *range(1, size)]
    whole, dy = (3 + torch.randn(2, sum(batches), channels, 16, 16, device="cuda")).to(dtype)
    exact = whole.double().requires_grad_()
    expected = F.batch_norm(exact, None, None, training=True)
    dy[expected.abs() < 1e-4] = 0
    expected.relu().backward(dy.double())
    xs, dys = ([*map(lay_out, each.split(batches), layouts)] for each in (whole, dy))
    results, operands = {}, (None, None, None, None, 1e-5, *RELU, None)

    def work(rank, handle):
        y, moments = native_op("forward")(xs[rank], None, *operands, handle)
        (dx,) = native_op("backward")(
            dys[rank], xs[rank], None, moments, None, [], *operands, handle, True
        )
        results[rank] = y, dx, moments

    replay = captured(size, work)
    for _ in range(300):  # past the wrap of the epoch
        replay()
    torch.cuda.synchronize()
    y, dx, moments = zip(*results.values(), strict=True)
    assert_near(torch.cat(y), expected.relu())
    assert_near(torch.cat(dx), exact.grad)
    assert all(torch.equal(each, moments[0]) for each in moments)


@pytest.mark.parametrize(
    ("channels", "dtype", "layouts"),
    [
        (32, torch.bfloat16, ["channels_last"] * 8),  # in clusters
        (24, torch.float32, ["channels_last", "plain"] * 2),  # in a reduction's last blocks
        (40, torch.float16, ["plain", "channels_last", "plain"]),  # beside a kernel of its own
    ],
)
def test_layers_whose_ranks_take_different_kernels(process, channels, dtype, layouts):
    process.run(_layers, channels, dtype, layouts)


def _row(width=8):
    return torch.ones(1 + 2 * width, dtype=torch.float64, device="cuda")


def _go_wrong(fault):
    open_ranks(1)
    rows = [_row(), _row(9 if fault == "width" else 8)]

    def work(rank, handle):
        named = native_op("label_exchange")(handle, 0.5, "they differ", "layer 'stem'")
        native_op("share")(rows[rank], named, fault != "direction" or rank == 0)

    captured(2, work, 0.2)([0] if fault == "absence" else [0, 1])
    torch.cuda.synchronize()


@pytest.mark.parametrize("fault", ["width", "direction", "absence"])
def test_a_kernel_ends_by_itself_and_names_the_layer(process, fault):
    start = len(process.log.read_text()) if process.log.exists() else 0
    with pytest.raises(RankError):
        process.run(_go_wrong, fault)
    said = process.log.read_text()[start:]
    assert "layer 'stem'" in said and ("timeout" if fault == "absence" else "they differ") in said


def _two_streams(is_ordered):
    (own, other), (first, second) = open_ranks(2)
    row, third = _row(), torch.cuda.Stream()
    native_op("share")(row, open_ranks(1)[0][0], True)  # loads the kernel
    torch.cuda._sleep(1)  # and this one, whose loading would wait for the first exchange
    rows, found = [row, 2 * row], []
    for stream in first, second, third:  # so that no later allocation waits for the GPU
        with torch.cuda.stream(stream):
            _row()
    torch.cuda.synchronize()
    if not is_ordered:
        graphs = [torch.cuda.CUDAGraph() for _ in rows]
        for graph in graphs:
            with torch.cuda.graph(graph):
                native_op("share")(row, own, True)
    for index, stream in enumerate([first, third]):
        with torch.cuda.stream(stream):
            found.append(
                native_op("share")(rows[index], own, True) if is_ordered else graphs[index].replay()
            )
    with torch.cuda.stream(second):
        torch.cuda._sleep(10**8)
        for each in rows:
            native_op("share")(each, other, True)
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(found), 2 * torch.stack(rows))


def test_streams_take_a_mailbox_in_turn(process):
    process.run(_two_streams, True)
    with pytest.raises(RankError):
        process.run(_two_streams, False)
    assert "ran at once" in process.log.read_text()
