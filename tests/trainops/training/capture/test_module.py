"""One module captured inside a loop that stays eager."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn

import trainops

from .rig import STEPS, Rig, compare, small_resnet


def captured(rig, module, **options):
    if not rig.is_reference:
        rig.captured = trainops.capture_module(module, **options).forward


def a_loss_that_depends_on_the_data(rig):
    captured(rig, rig.core, strict=True)
    model, optimizer, losses = rig.wrap(), rig.sgd(), []
    for index in range(STEPS + 10):
        x, y = rig.batch(side=8 + index % 2)
        logits = model(x)
        losses.append(rig.loss(logits[y > 0], y[y > 0]))
        losses[-1].backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
        if index == 30:
            with torch.no_grad():
                losses.append(rig.loss(model.eval()(x), y))
            model.train()
    return [loss.detach() for loss in losses], optimizer.state_dict()["state"]


def a_block_in_the_middle(rig):
    captured(rig, rig.core[3], strict=True)
    rig.wrap()
    step = rig.plain_step(rig.sgd())
    return [step(*rig.batch()) for _ in range(STEPS)], None


def two_calls_before_one_backward(rig):
    captured(rig, rig.core)
    optimizer, losses = rig.sgd(), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = sum(rig.loss(rig.core(x), y) for x, y in (rig.batch(), rig.batch()))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses, None


@pytest.mark.gpu
@pytest.mark.parametrize("loop", [a_loss_that_depends_on_the_data, a_block_in_the_middle])
def test_equals_the_eager_loop(ranks, loop):
    compare(loop, "cuda")
    ranks(2, "nccl").run(compare, loop, "cuda")


@pytest.mark.gpu
def test_a_second_call_runs_eagerly():
    compare(two_calls_before_one_backward, "cuda", warns=["again before the backward"])


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.auxiliary = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x, scale=1.0):
        return {"main": self.main(x) * scale, "auxiliary": self.auxiliary(x), "best": x.argmax(1)}


@pytest.mark.gpu
def test_unused_outputs_autocast_and_a_second_backward():
    plain = TwoHeads().cuda()
    model = trainops.capture_module(copy.deepcopy(plain), strict=True)
    for index in range(8):
        x, results = torch.randn(4, 3, device="cuda"), []
        for module in model, plain:
            module.zero_grad()
            leaf = x.clone().requires_grad_()
            with torch.autocast("cuda", torch.bfloat16):
                outputs = module(leaf, scale=2.0)
            outputs["main" if index % 2 else "auxiliary"].sum().backward()
            results.append([outputs, leaf.grad, [p.grad for p in module.parameters()]])
        torch.testing.assert_close(*results)
    assert model.forward.stats.replays == 5
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(leaf, scale=2.0)["main"].sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward for each forward"):
        loss.backward()


def test_keys_signature_copies_and_pickles_are_those_of_the_module():
    plain, x = small_resnet(), torch.randn(2, 3, 8, 8)
    model = trainops.capture_module(trainops.capture_module(copy.deepcopy(plain)))
    trainops.convert_sync_batchnorm(model, fuse=True)
    assert trainops.fused_layers(model)["1"] == "relu"
    assert list(model.state_dict()) == list(plain.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    torch.save(model, file := io.BytesIO())
    assert b"capture" not in file.getvalue()
    for other in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        torch.testing.assert_close(other(x), plain(x))
        assert other[1].num_batches_tracked == 1
    assert model[1].num_batches_tracked == 0
    torch.testing.assert_close(model(x), plain(x))


def test_a_wrapper_is_refused():
    with pytest.raises(ValueError, match=r"capture_module\(model.module\)"):
        trainops.capture_module(nn.DataParallel(nn.ReLU()))


@pytest.mark.gpu
def test_torchs_own_make_graphed_callables_takes_a_fused_model():
    rig, plain = Rig("cuda", False), Rig("cuda", True)
    model = torch.cuda.make_graphed_callables(copy.deepcopy(rig.core), (rig.batch()[0],))
    model.load_state_dict(plain.core.state_dict())
    for _ in range(3):
        x, y = rig.batch()
        for module in model, plain.core:
            module.zero_grad()
            rig.loss(module(x), y).backward()
        gradients = ([p.grad for p in module.parameters()] for module in (model, plain.core))
        torch.testing.assert_close(*gradients)
    torch.testing.assert_close(model.state_dict(), plain.core.state_dict())
