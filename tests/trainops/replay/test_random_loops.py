"""Whatever a loop does around a captured model, it gets what it would get eagerly."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import trainops
from tests.trainops.batchnorm.reference import with_reference

from .stand_in import replaying_on_the_cpu


class Momentum(nn.Module):
    """State that forward reads and writes: in place, through `.data`, or as a new tensor."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        self.register_buffer("centre", torch.ones(4, 4))

    def forward(self, x):
        y, mean = x @ self.centre.clone(), x.detach().mean(0).tanh()
        if self.way == "new":
            self.centre = self.centre.lerp(mean, 0.3)
        else:
            (self.centre.data if self.way == "data" else self.centre).lerp_(mean, 0.3)
        return y


LAYERS = [
    *[lambda: nn.Linear(4, 4), nn.Tanh, nn.SiLU] * 2,
    lambda: nn.BatchNorm1d(4),
    lambda: nn.BatchNorm1d(4, momentum=None),
    lambda: nn.Dropout(0.3),
    lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    *(partial(Momentum, way) for way in ("in place", "data", "new")),
]


class Network(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.body, self.first, self.second = (
            nn.Sequential(nn.Linear(4, 4), *(make() for make in rng.choices(LAYERS, k=4)))
            for _ in range(3)
        )
        self.shows_features, self.gain = rng.random() < 0.5, 1.0

    def forward(self, x):
        features = self.body(x) * self.gain
        outputs = self.first(features), self.second(features.cos())
        return *outputs, features if self.shows_features else outputs[0].argmax(1)


def loss_of(outputs):
    return sum(y.sin().mean() for y in outputs if y.requires_grad)


def plain(model, x):
    loss_of(outputs := model(x)).backward()
    return outputs


def one_output(model, x):
    loss_of(model(x)[1:2]).backward()


def two_calls(model, x):
    loss_of([*model(x), *model(x.flip(1))]).backward()


def backwards_in_turn(model, x):
    first, second = model(x), model(x * 2)
    loss_of(first).backward(), loss_of(second).backward()


def two_backwards(model, x):
    loss_of((outputs := model(x))[:1]).backward(retain_graph=True)
    loss_of(outputs[1:]).backward()


def input_gradient(model, x):
    return torch.autograd.grad(loss_of(model(x.requires_grad_())), x)


def some_parameters(model, x):
    loss_of(model(x)).backward(inputs=list(model.first.parameters()))


def penalty(model, x):
    (dx,) = torch.autograd.grad(loss := loss_of(model(x.requires_grad_())), x, create_graph=True)
    (loss + dx.square().mean()).backward()


def watches_an_output(model, x):
    watched = [y for y in model(x) if y.requires_grad]
    watched[-1].register_hook(lambda gradient: gradient * 0.3), watched[-1].retain_grad()
    found = torch.autograd.grad(loss_of(watched), watched[-1], retain_graph=True)
    loss_of(watched).backward()
    return found, watched[-1].grad


def hooks_a_parameter(model, x):
    with model.first[0].weight.register_hook(torch.neg):
        plain(model, x)


def changes_an_output(model, x):
    (model(x)[0].detach().neg_(), loss_of([model(x)[1] + 0]).backward())


def a_teacher_beside_it(model, x):
    outputs = model(x)
    with torch.no_grad():
        target = model(x.flip(0))[0]
    (F.mse_loss(outputs[0], target) + loss_of(outputs[1:])).backward()


def drops_a_call(model, x):
    model(x)
    plain(model, x)


def batched_gradients(model, x):
    y = model(x.requires_grad_())[0]
    return torch.autograd.grad(y, x, torch.stack([y, y.cos()]).detach(), is_grads_batched=True)


def a_layer_before_it(model, x):
    plain(model, x := x.requires_grad_().sin())


def an_expanded_input(model, x):
    plain(model, x[:, :1].expand(-1, 4))


ACTIONS = [
    *(plain, one_output, two_calls, backwards_in_turn, two_backwards, input_gradient, penalty),
    *(some_parameters, watches_an_output, hooks_a_parameter, changes_an_output, drops_a_call),
    *(a_teacher_beside_it, a_layer_before_it, an_expanded_input, batched_gradients),
]
CHANGES = [
    lambda m: setattr(m, "gain", m.gain / 2),
    lambda m: m.body.train(not m.body.training),
    lambda m: m.second[0].requires_grad_(not m.second[0].weight.requires_grad),
    lambda m: setattr(m.body[0].weight, "data", m.body[0].weight.data * 0.9),
    lambda m: m.load_state_dict(copy.deepcopy(m.state_dict())),
]


def train(model, seed, device):
    """One action for some steps, so that it is replayed, and then others."""
    rng, seen = random.Random(seed), []
    torch.manual_seed(seed)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.5)
    usual, other = rng.choice([plain, rng.choice(ACTIONS)]), ACTIONS[seed % len(ACTIONS)]
    for step in range(14):
        x = torch.randn(3 if step in (9, 12) and seed % 4 == 1 else 5, 4, dtype=torch.float64).to(
            device
        )
        if step == 10:
            rng.choice(CHANGES)(model)
        result = (other if step in (5, 6, 13) else usual)(model, x)
        gradients = [p.grad for p in model.parameters()]
        seen.append(copy.deepcopy([detached(result), gradients, model.state_dict()]))
        if rng.random() < 0.7:
            optimizer.step(), optimizer.zero_grad(rng.random() < 0.7)
    return seen


def detached(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, tree)


def check(seed, device):
    torch.manual_seed(seed)
    model, reference = with_reference(Network(random.Random(seed)), device)
    if seed % 2:
        trainops.convert_sync_batchnorm(model, fuse=True)
    expected = train(reference, seed, device)
    with replaying_on_the_cpu():
        actual = train(trainops.capture_module(model), seed, device)
    note = partial("seed {}: {}".format, seed)
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8, msg=note)
    return model.forward.stats.replays


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:trainops runs", "ignore:.*no batch norm")
@pytest.mark.parametrize("part", range(4))
def test_random_loops(device, part):
    replays = [check(seed, device) for seed in range(part, len(ACTIONS), 4)]
    assert sum(replays) > 4 * len(replays)
