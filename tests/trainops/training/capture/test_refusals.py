"""A step that no graph can stand for stays eager, equal, and is named once."""

import inspect
import logging
import random
import time
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

import trainops
from tests.ranks import RankError, Ranks

from .rig import Rig, compare

pytestmark = pytest.mark.gpu


def hidden_counter():
    """Where no watch can follow it."""
    space = {"count": 0}
    exec("def read():\n    globals()['co' + 'unt'.lower()] += 1\n    return eval('count')", space)
    return space["read"]


def loop_with(make, rig):
    """`make(state)` gives a function of (loss, index) that the step multiplies its loss by."""
    model, optimizer, state = rig.wrap(), rig.sgd(), {}
    random.seed(0), np.random.seed(0)
    factor, takes_index = make(state), make is a_float_argument

    def step(x, y, index):
        optimizer.zero_grad()
        loss = rig.loss(model(x), y)
        (loss * factor(loss, index)).backward()
        optimizer.step()
        return loss.detach()

    step, losses = rig.capture(step, optimizer), []
    for index in range(30):
        if "outside" in state:
            state["outside"](index)
        losses.append(step(*rig.batch(), index / 7 if takes_index else 0))
    return losses, optimizer.state_dict()["state"]


def reads_the_loss(_):
    return lambda loss, _: 1 + 0 * loss.item()


def branches_on_the_loss(_):
    return lambda loss, _: 1 if loss > 0 else 2


def prints(_):
    return lambda *_: print("a step") or 1


def logs(_):
    return lambda *_: logging.getLogger("training").warning("a step") or 1


def draws_in_python(_):
    return lambda *_: random.random()


def draws_in_numpy(_):
    return lambda *_: np.random.beta(1, 1)


def draws_on_the_cpu(_):
    return lambda loss, _: torch.rand(2).to(loss.device, non_blocking=True).sum()


def reads_the_clock(_):
    return lambda *_: 1 + 0 * time.time()


def a_float_argument(_):
    return lambda _, index: index


def counts(_):
    count = 0

    def factor(*_):
        nonlocal count
        count += 1
        return 1 / count

    return factor


def counts_out_of_sight(_):
    read = hidden_counter()
    return lambda *_: 1 / read()


def keeps_its_losses(_):
    history = []
    return lambda loss, _: history.append(loss.detach()) or 1


def reads_a_counter(state):
    config = {"epoch": 0}
    state["outside"] = partial(config.__setitem__, "epoch")
    return lambda *_: 1 / (1 + config["epoch"])


def reads_a_rebound_tensor(state):
    weight, kept = None, []

    def rebind(index):
        nonlocal weight
        kept.append(weight := torch.full((), 1 / (1 + index), device="cuda"))

    state["outside"] = rebind
    return lambda *_: weight


def breaks_the_capture_itself(_):
    return lambda *_: torch.cuda.current_stream().query() * 0 + 1


def line_of(make):
    lines, first = inspect.getsourcelines(make)
    return f"test_refusals.py:{first + len(lines) - 1}"


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (reads_the_loss, ["waits for the GPU", line_of(reads_the_loss)]),
        (branches_on_the_loss, ["waits for the GPU", line_of(branches_on_the_loss)]),
        (prints, ["it prints", line_of(prints), "uncaptured"]),
        (logs, ["it logs", line_of(logs)]),
        (draws_in_python, ["Python's `random`", line_of(draws_in_python)]),
        (draws_in_numpy, ["numpy.random", line_of(draws_in_numpy)]),
        (draws_on_the_cpu, ["between the CPU and the GPU", line_of(draws_on_the_cpu)]),
        (reads_the_clock, ["the clock", line_of(reads_the_clock)]),
        (a_float_argument, ["the argument index keeps changing", "in a tensor"]),
        (counts, ["count keeps changing", "test_refusals.py:"]),
        (counts_out_of_sight, ["Python value that changes", "test_refusals.py:"]),
        (keeps_its_losses, ["history", line_of(keeps_its_losses)]),
        (reads_a_counter, ["config['epoch'] keeps changing", line_of(reads_a_counter)]),
        (reads_a_rebound_tensor, ["weight keeps changing", line_of(reads_a_rebound_tensor)]),
        (breaks_the_capture_itself, ["CUDA cannot record it", line_of(breaks_the_capture_itself)]),
    ],
)
def test_stays_eager_and_says_why(make, says):
    stats = compare(partial(loop_with, make), "cuda", 0, says)
    assert (stats.replays, stats.eager_steps) == (0, 30)
    assert torch.rand(2, device="cuda").isfinite().all()  # the generator left its capture


def _only_the_second(make, rig):
    return loop_with(make if dist.get_rank() else lambda _: lambda *_: 1, rig)


@pytest.mark.parametrize("make", [reads_the_loss, breaks_the_capture_itself])
def test_one_rank_that_cannot_capture_keeps_all_eager(ranks, make):
    ranks(2, "nccl").run(_stays_eager, make)


def _stays_eager(make):
    is_told = dist.get_rank() or make is breaks_the_capture_itself
    stats = compare(partial(_only_the_second, make), "cuda", 0, [] if is_told else None)
    assert stats.replays == 0


def _strict():
    rig = Rig("cuda", False)
    rig.wrap()
    train = rig.plain_step(optimizer := rig.sgd())
    is_second = dist.get_rank() == 1
    step = rig.capture(
        lambda x, y: train(x, y).item() if is_second else train(x, y), optimizer, strict=True
    )
    with pytest.raises(trainops.CaptureError, match="waits for the GPU" if is_second else "rank 1"):
        for _ in range(20):
            step(*rig.batch())
    assert rig.core[1].num_batches_tracked == step.stats.eager_steps
    assert train(*rig.batch()).isfinite()
    return step.stats.eager_steps


def test_strict_raises_on_all_ranks_before_the_step(ranks):
    first, second = ranks(2, "nccl").run(_strict)
    assert first == second


def _lose_a_rank(when):
    group = dist.new_group(timeout=timedelta(seconds=5))
    layer = trainops.SyncBN(3, process_group=group, device="cuda")
    optimizer, lost = torch.optim.SGD(layer.parameters(), 0.1), []

    @trainops.uncaptured
    def go_silent():
        time.sleep(200 * len(lost))  # like a host that lost power

    def step(x):
        go_silent()
        return layer(x).sum().detach()

    step, x = trainops.capture_step(step, layer, optimizer, strict=True), torch.randn(4, 3).cuda()
    while not step.stats.replays:
        step(x)
    if dist.get_rank() == 1:
        lost.append(1)
        if when == "between steps":
            go_silent()
    step(x).item()


@pytest.mark.parametrize(
    ("when", "says"),
    [("between steps", "(?s)rank 0 failed.*lost another rank"), ("in a replay", "rank 0 died")],
)
def test_a_lost_rank_ends_in_an_error(when, says):
    with pytest.raises(RankError, match=says):
        Ranks(2, "nccl").run(_lose_a_rank, when)


def _ends_with_graphs_alive():
    rig = Rig("cuda", False)
    rig.wrap()
    step = rig.capture(rig.plain_step(optimizer := rig.sgd()), optimizer, strict=True)
    while not step.stats.replays:
        step(*rig.batch())
    dist.destroy_process_group()
    return dist.is_initialized()


def test_the_process_group_can_be_destroyed(ranks):
    try:
        assert ranks(2, "nccl").run(_ends_with_graphs_alive) == [False, False]
    finally:
        ranks(2, "nccl").close()
