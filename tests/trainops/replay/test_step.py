"""Loops as people write them. Each is held against plain torch, alone and on two ranks."""

import copy
import io
import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import trainops

from .rig import STEPS, Rig, compare


def state_of(optimizer):
    return optimizer.state_dict()["state"]


def cosine_schedule_outside(rig):
    rig.wrap()
    optimizer = torch.optim.Adam(rig.core.parameters(), 0.01, weight_decay=1e-3)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    step, losses = rig.capture(rig.plain_step(optimizer), optimizer), []
    for _ in range(STEPS):
        losses.append(step(*rig.batch()))
        schedule.step()
    return losses, state_of(optimizer)


def one_cycle_inside_with_clipping_and_ddp_afterwards(rig):
    model, optimizer = rig.core, torch.optim.AdamW(rig.core.parameters())
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.02, STEPS)

    def step(x, y):
        loss = rig.loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return {"loss": loss, "name": "train"}

    step = rig.capture(step, optimizer, strict=True)
    model = rig.wrap(gradient_as_bucket_view=True)
    return [step(*rig.batch())["loss"].detach() for _ in range(STEPS)], state_of(optimizer)


def rate_by_hand_and_evaluation(rig):
    model, optimizer = rig.wrap(), rig.sgd()
    step, losses = rig.capture(rig.plain_step(optimizer), optimizer, strict=True), []
    for index in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.05 / (1 + index)
        losses.append(step(*rig.batch()))
        if index % 20 == 19:
            x, y = rig.batch(6)
            with torch.no_grad():
                losses.append(rig.loss(model.eval()(x), y))
            model.train()
    return losses, [p.grad for p in rig.core.parameters()]


def accumulation(rig):
    model, optimizer = rig.wrap(), rig.sgd()

    def step(x, y, is_last):
        with nullcontext() if is_last else rig.no_sync():
            loss = rig.loss(model(x), y) / 4
            loss.backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    step = rig.capture(step, optimizer, strict=True)
    batches = (rig.batch(side=8 + index % 3) for index in range(3 * STEPS))
    return [step(x, y, i % 4 == 3) for i, (x, y) in enumerate(batches)], state_of(optimizer)


def gradient_scaler_with_an_overflow(rig):
    model, optimizer, scaler = rig.wrap(), rig.sgd(), torch.amp.GradScaler(rig.device, 1024.0)

    def step(x, y, factor):
        optimizer.zero_grad()
        loss = rig.loss(model(x), y)
        scaler.scale(loss * factor).backward()
        gradients = [p.grad for p in model.parameters()]
        scaler.unscale_(optimizer)
        norm = nn.utils.get_total_norm(gradients)
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.5, norm)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    step, losses = rig.capture(step, optimizer, strict=True), []
    for index in range(STEPS):
        overflows = index == 30 and (rig.is_reference or rig.ranks == 1 or dist.get_rank() == 1)
        losses.append(step(*rig.batch(), torch.tensor(torch.inf if overflows else 1.0)))
    assert scaler.get_scale() == 512
    return losses, state_of(optimizer)


def mixup_weight_in_a_tensor_and_batches_on_the_cpu(rig):
    model, optimizer = rig.wrap(), rig.sgd()

    def step(batch, *, weight):
        x, y = (t.to(rig.device, non_blocking=True) for t in (batch["image"], batch["labels"][0]))
        optimizer.zero_grad()
        loss = weight * rig.loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    step, losses = rig.capture(step, optimizer, strict=True), []
    for index in range(STEPS):
        x, y = (tensor.cpu() for tensor in rig.batch())
        x = x.pin_memory() if rig.device == "cuda" and index % 2 else x
        weight = torch.tensor(1 / (1 + index), dtype=torch.float64)
        losses.append(step({"image": x, "labels": [y]}, weight=weight))
    return losses, None


def averages_inside_and_outside(rig):
    model, optimizer = rig.wrap(), rig.sgd()
    inner, outer = (copy.deepcopy(rig.core) for _ in range(2))
    train, logged = rig.plain_step(optimizer), []

    @torch.no_grad()
    def average(into):
        for mean, weight in zip(into.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight, 0.1)

    @trainops.uncaptured
    def log(loss):
        logged.append(loss)

    def step(x, y):
        log(train(x.mul_(2), y))
        average(inner)

    step, inputs = rig.capture(step, optimizer, strict=True), []
    for _ in range(STEPS):
        x, y = rig.batch()
        step(x, y)
        inputs.append(x.sum() * (1 if rig.is_reference else rig.ranks))
        average(outer)
    return logged + inputs, [*inner.parameters(), *outer.parameters()]


def ten_sizes_and_a_smaller_last_batch(rig):
    rig.wrap()
    step = rig.capture(rig.plain_step(optimizer := rig.sgd()), optimizer, strict=True)
    shapes = [(2, 8) if index % 25 == 24 else (4, 8 + index % 10) for index in range(2 * STEPS)]
    return [step(*rig.batch(*shape)) for shape in shapes], state_of(optimizer)


def a_size_that_only_one_rank_sees(rig):
    rig.wrap()
    step = rig.capture(rig.plain_step(optimizer := rig.sgd()), optimizer, strict=True)
    sizes = [[3 if index % 5 == 4 else 4, 4][: rig.ranks] for index in range(STEPS + 10)]
    return [step(*rig.batch(sizes=each)) for each in sizes], state_of(optimizer)


def freezing_and_a_variable_that_changes_now_and_then(rig):
    model, optimizer, weight = rig.wrap(), rig.sgd(), 1.0

    def step(x, y):
        optimizer.zero_grad()
        loss = weight * rig.loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    step, losses = rig.capture(step, optimizer, strict=True), []
    for index in range(STEPS + 20):
        weight = 1.0 if index < 55 else 0.5
        rig.core[3].bn1.train(not 20 <= index < 40)
        if not dist.is_initialized():  # DDP does not allow it
            rig.core[0].requires_grad_(not 20 <= index < 40)
        losses.append(step(*rig.batch()))
    return losses, state_of(optimizer)


def python_that_changes_with_every_step(rig):
    model, optimizer, history, settings = rig.wrap(), rig.sgd(), [], {"epoch": 0}
    draws = random.Random(0)

    def step(x, y, index, name):
        optimizer.zero_grad()
        loss = rig.loss(model(x * draws.random()), y)
        history.append((name, loss.item()))
        (loss / (1 + settings["epoch"] + index / 7 + len(history))).backward()
        optimizer.step()
        return loss.detach()

    step, losses = rig.capture(step, optimizer, strict=True), []
    for settings["epoch"] in range(STEPS):
        losses.append(step(*rig.batch(), settings["epoch"], len(losses)))
    return losses, history


def resuming(rig):
    rig.wrap()
    step = rig.capture(rig.plain_step(optimizer := rig.sgd()), optimizer, strict=True)
    losses, file = [step(*rig.batch()) for _ in range(20)], io.BytesIO()
    torch.save([rig.core.state_dict(), optimizer.state_dict()], file)
    losses += [step(*rig.batch()) for _ in range(10)]
    weights, state = torch.load(io.BytesIO(file.getvalue()), "cpu")
    rig.core.load_state_dict(weights)
    optimizer.load_state_dict(state)
    losses += [step(*rig.batch()) for _ in range(20)]
    on_cpu = torch.optim.SGD(copy.deepcopy(rig.core).cpu().parameters(), 1.0)
    on_cpu.load_state_dict(optimizer.state_dict())
    assert type(on_cpu.param_groups[0]["lr"]) is float
    return losses, state_of(on_cpu)


LOOPS = [
    cosine_schedule_outside,
    one_cycle_inside_with_clipping_and_ddp_afterwards,
    rate_by_hand_and_evaluation,
    accumulation,
    gradient_scaler_with_an_overflow,
    mixup_weight_in_a_tensor_and_batches_on_the_cpu,
    averages_inside_and_outside,
    ten_sizes_and_a_smaller_last_batch,
    a_size_that_only_one_rank_sees,
    freezing_and_a_variable_that_changes_now_and_then,
    python_that_changes_with_every_step,
    resuming,
]


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_equals_the_eager_loop(device, loop):
    compare(loop, device)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [LOOPS[1], accumulation, LOOPS[4], a_size_that_only_one_rank_sees])
def test_equals_one_process_on_two_ranks(ranks_on_device, device, loop):
    ranks_on_device(2).run(compare, loop, device)


def test_on_a_cpu_it_tells_what_a_gpu_would_replay():
    rig = Rig("cpu", False)
    step = rig.capture(rig.plain_step(optimizer := rig.sgd()), optimizer, strict=True)
    for _ in range(30):
        step(*rig.batch())
    assert (step.stats.replays, step.stats.reasons) == (0, {"not on a GPU": 30})
    (line,) = trainops.fusion_report(rig.core).replays[""]
    assert line.endswith("would be replayed on a GPU") and line in str(
        trainops.fusion_report(rig.core)
    )


@pytest.mark.parametrize(
    ("arguments", "error", "says"),
    [
        ((None, nn.ReLU(), []), TypeError, "step must be the function"),
        ((print, nn.Linear(1, 1).parameters(), []), TypeError, "model must be one Module"),
        ((print, nn.ReLU(), nn.ReLU()), TypeError, "optimizer must be one Optimizer"),
    ],
)
def test_bad_arguments(arguments, error, says):
    with pytest.raises(error, match=says):
        trainops.capture_step(*arguments)
