"""What is watched, and what a rehearsal sees. None of it needs a GPU."""

import argparse
import itertools
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from timm.utils import ModelEmaV3
from torch import nn

import trainops
from trainops.training.capture._arguments import Arguments
from trainops.training.capture._churn import Churn
from trainops.training.capture._code import UserCode
from trainops.training.capture._ranks import ranks_of
from trainops.training.capture._rehearsal import Rehearsal
from trainops.training.capture._watch import Watch

from .rig import small_resnet

USER, CPU = UserCode(__name__), torch.device("cpu")
TEMPERATURE = 1.0


class Slots:
    __slots__ = ("gain",)


class Trainer:
    smoothing = 0.1

    def __init__(self):
        self.model = trainops.convert_sync_batchnorm(small_resnet(), fuse=True)
        self.model.append(nn.Dropout(0.0))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.scaler, self.ema = torch.amp.GradScaler("cpu"), ModelEmaV3(self.model)
        self.config = argparse.Namespace(weights={"main": [1.0]}, unread=0)
        self.array, self.tensor, self.slots = np.ones(2), torch.ones(()), Slots()
        self.slots.gain = self.offset = 1.0
        self.step = self.epoch = 0

    @property
    def shift(self):
        return self.offset

    def loss(self, logits):
        factor = self.config.weights["main"][0] * self.array[0] * self.tensor * self.slots.gain
        return (logits / TEMPERATURE + self.shift + self.smoothing).mean() * factor

    def train(self, x):
        self.optimizer.zero_grad()
        self.scaler.scale(loss := self.loss(self.model(x))).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        return loss.detach() * self.ema.decay


@pytest.fixture
def trainer():
    trainer = Trainer()
    trainer.train(torch.randn(2, 3, 8, 8))
    return trainer


def watch(function):
    return Watch({"step": function}, USER)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "globals()['TEMPERATURE'] = 2.0",
        "Trainer.smoothing = 0.2",
        "t.smoothing = 0.2",
        "t.offset = 2.0",
        "t.offset = 1",
        "t.slots.gain = 2.0",
        "t.config.weights['main'][0] = 2.0",
        "t.config.weights['main'].append(1)",
        "t.array[0] = 2",
        "t.tensor.add_(1)",
        "t.tensor = torch.ones(())",
        "t.ema.decay = 0.5",
        "t.model[3].bn1.eval()",
        "t.model[1].momentum = 0.5",
        "t.model[-1].p = 0.5",
        "t.model[2] = nn.Tanh()",
        "t.model[0].weight.requires_grad_(False)",
        "t.model[0].weight.data = t.model[0].weight.data.clone()",
        "t.model[0].weight.register_hook(print)",
        "t.model[0].register_forward_hook(print)",
        "t.model.register_forward_hook(print)",
        "t.optimizer.add_param_group({'params': [nn.Parameter(torch.ones(1))]})",
    ],
)
def test_sees_a_change_to_what_the_step_reads(trainer, change, monkeypatch):
    monkeypatch.setitem(globals(), "TEMPERATURE", 1.0)
    monkeypatch.setattr(Trainer, "smoothing", 0.1)
    before = watch(trainer.train)
    exec(change, globals(), {"t": trainer})
    assert not before.holds() and watch(trainer.train).state != before.state


@pytest.mark.parametrize(
    "change",
    [
        "t.schedule.step()",
        "t.step += 1; t.epoch += 1; t.config.unread += 1",
        "t.offset = float('1')",
        "t.optimizer.param_groups[0].update(lr=1.0, momentum=0.5)",
        "t.model.eval(); t.model.train()",
    ],
)
def test_passes_over_the_rest(trainer, change):
    before = watch(trainer.train)
    exec(change, globals(), {"t": trainer})
    assert before.holds() and watch(trainer.train).state == before.state


def test_finds_what_runs_eagerly_and_refuses_what_it_cannot_follow(trainer):
    found = watch(trainer.train)
    assert set(found.eager_objects) == {trainer.optimizer, trainer.schedule, trainer.scaler}
    assert set(trainer.model.parameters()) <= set(found.leaves) and not found.obstacle
    advance, numbers = trainer.schedule.step, itertools.count()
    assert "advance was bound before the step" in watch(lambda: advance()).obstacle
    assert "the iterator numbers" in watch(lambda: next(numbers)).obstacle


def rehearse(step):
    rehearsal = Rehearsal(watch(step), USER)
    rehearsal.run(step, Arguments((torch.ones(2),), {}), CPU)
    rehearsal.review(watch(step))
    return rehearsal


def test_a_rehearsal_leaves_out_what_runs_eagerly_and_notes_assignments():
    weight, mode, logged = torch.ones(2, requires_grad=True), "eval", []
    optimizer = torch.optim.Adam([weight])
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    log = trainops.uncaptured(lambda loss: logged.append(loss.item() + random.random()))

    def step(x):
        nonlocal mode
        mode = "train"
        optimizer.zero_grad()
        (loss := (x * weight.detach().clone().requires_grad_()).sum()).backward()
        optimizer.step(), schedule.step(), log(loss)

    first, second, third = (rehearse(step) for _ in range(3))
    assert (first.assignments, second.assignments) == ({"mode": "train"}, {})
    assert not third.obstacle and not third.difference(second)
    assert len(logged) == schedule.last_epoch == 3 and "step" not in vars(schedule)


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("print(1)", "it prints"),
        ("random.random()", "Python's `random`"),
        ("torch.rand(1)", "generator for the CPU"),
        ("own.random()", "it changes own"),
        ("kept.append(x)", "it changes kept"),
        ("kept[0].add_(1)", "changes a tensor on the CPU"),
        ("object()", "returns an object of type object"),
        ("eval('optimizer').step()", "it steps SGD"),
        ("x * eval('hidden')", "trains a tensor that is in no"),
        ("x * eval('next(numbers)')", "Python value that changes between calls (loop.py:1)"),
        ("x * eval('tensors')[eval('next(numbers)')]", "another tensor on each call (loop.py:1)"),
    ],
)
def test_a_rehearsal_names_what_a_replay_would_lose(body, says):
    hidden = torch.ones(2, requires_grad=True)
    space = {"own": random.Random(), "kept": [torch.ones(1)], "numbers": itertools.count()}
    space |= {"hidden": hidden, "optimizer": torch.optim.SGD([hidden])}
    space["tensors"] = [torch.ones(2), torch.ones(2)]
    step = eval(compile(f"lambda x: {body}", "loop.py", "eval"), globals() | space)
    first, second = rehearse(step), rehearse(step)
    assert says in (second.obstacle or second.difference(first))


@pytest.mark.parametrize("clock", ["time.time", "time.perf_counter_ns", "monotonic"])
@pytest.mark.parametrize("profiles", [False, True])
def test_a_clock_is_an_obstacle_only_if_it_is_read(clock, profiles):
    """Detectors carry a profiling branch in their forward."""
    space = {"time": time, "monotonic": time.monotonic, "profiles": profiles}
    step = eval(compile(f"lambda x: profiles and {clock}()", "loop.py", "eval"), space)
    before = eval(clock, space)
    found = watch(step).obstacle or rehearse(step).obstacle
    assert found.startswith("it reads the clock (loop.py:1)") if profiles else not found
    assert eval(clock, space) is before


def test_churn_blames_a_value_that_is_always_new_but_not_one_that_replays_pay_for():
    churn = Churn()
    names = [churn.blame({"flag": step % 2, "weight": step}, 0) for step in range(10)]
    assert names == [""] * 8 + ["weight"] * 2
    churn = Churn()
    assert not any(churn.blame({"epoch": epoch}, 100 * epoch) for epoch in range(100))


def _gathers():
    return ranks_of([dist.group.WORLD], CPU).gather(10 * dist.get_rank() - 1)


@pytest.mark.slow
def test_ranks_learn_each_others_numbers(ranks):
    assert ranks(3).run(_gathers) == [{0: -1, 1: 9, 2: 19}] * 3
