"""A graph holds only while all that its forward read stays as it was."""

import copy
import gc
import random
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.layers.activations_me import SwishMe
from torch import nn
from torchvision.models.resnet import BasicBlock

from tests.trainops.batchnorm.reference import assert_same_step, fusing_backend, with_reference
from trainops import convert_sync_batchnorm, fused_layers, fusion_report

from .test_safety import Doubled


def negate(x):
    return x.neg_()


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
        self.act, self.prelu, self.drop = nn.ReLU(True), nn.PReLU(4), nn.Dropout(0.0)
        self.drop.__class__ = type("Dropout", (nn.Dropout,), {})  # which a change may patch
        self.pool, self.extra = nn.AdaptiveAvgPool2d(1), None
        self.flag, self.gain, self.calls = False, 0.5, 0

    def scale(self, z, gain):
        return z * gain


def block_of(*lines):
    """A class of its own, whose forward has these lines."""
    names = {"F": F, "torch": torch, "negate": negate, "Doubled": Doubled, "curve": F.silu}
    exec("def forward(self, x):\n" + "".join(f"    {line}\n" for line in lines), names)
    return type("Block", (Parts,), {"forward": names["forward"]})()


def ran_fused(model):
    return {name: each.fused for name, each in fusion_report(model).layers.items() if each.fused}


def image(device="cpu"):
    return torch.randn(4, 4, 3, 3, dtype=torch.float64).to(device)


START = "z = self.bn(self.conv(x))", "z = self.bn(x)", "z = self.bn(F.gelu(self.conv(x)))"
MIDDLE = [
    *["z = z + x", "z += x", "z = torch.add(x, z)", "z = self.drop(z)", "z = self.prelu(z)"] * 2,
    "z += self.shortcut(x)",
    "z = self.shortcut(x) + z",
    "r = self.shortcut(x); z = self.bn(z) + r",
    "z = z + self.pool(x)",
    "z = F.relu(z) + z",
    "z = self.scale(z, self.gain)",
    "z -= x",
    "r = x * 2; r += z; z = r",
    "r = x * 2; z = z + r; negate(r)",
    "self.act(z)",
    "z = z + self.bn(x)",
    "if self.flag: z = z * 3",
    "if self.training: z = z + x",
    "if self.extra is not None: z = self.extra(z)",
]
END = "self.act(z)", "curve(z)", "F.leaky_relu(z, self.gain)", "F.gelu(z, approximate='tanh')", "z"


def _swap_order(block):
    first, *_ = block.shortcut._modules
    block.shortcut._modules[first] = block.shortcut._modules.pop(first)


def _halve(module, *seen):
    return seen[-1] / 2 if len(seen) == 2 else seen[0][0] / 2


def _patch_class(block):
    forward = type(block).forward
    type(block).forward = lambda self, x: forward(self, x) * 2


CHANGES = [
    lambda b: setattr(b, "flag", not b.flag),
    lambda b: setattr(b, "gain", b.gain / 2),
    lambda b: setattr(b, "extra", nn.Tanh()),
    lambda b: setattr(b, "act", nn.ELU()),
    lambda b: setattr(b, "act", SwishMe()),
    lambda b: setattr(b.act, "__class__", nn.Tanh),
    lambda b: setattr(b.act, "forward", torch.sin),
    lambda b: setattr(b.drop, "p", 0.5),
    lambda b: setattr(b.prelu, "weight", nn.Parameter(-b.prelu.weight.detach())),
    lambda b: b.shortcut.append(nn.Tanh()),
    lambda b: b.train(not b.training),
    lambda b: b.bn.eval(),
    lambda b: b.act.register_forward_pre_hook(_halve),
    lambda b: b.bn.register_forward_hook(_halve),
    lambda b: b.shortcut.register_forward_hook(_halve),
    lambda b: b.register_forward_hook(_halve),
    lambda b: type(b).forward.__globals__.update(curve=F.mish),
    lambda b: setattr(b, "scale", torch.sub),
    lambda b: setattr(type(b), "scale", lambda self, z, gain: z + gain),
    _swap_order,
    _patch_class,
    lambda b: setattr(type(b.drop), "forward", lambda self, z: z * 2),
    lambda b: setattr(b.bn, "eps", 0.3),
    lambda b: setattr(b.bn, "momentum", 0.7),
    lambda b: b.bn.requires_grad_(False),
    lambda b: b.prelu.register_full_backward_pre_hook(lambda _, dy: (dy[0] * 2,)),
    lambda b: b.conv.register_full_backward_hook(lambda _, dx, __: (dx[0] * 2,)),
]


def random_blocks(seed, device):
    """(fused, plain), which share no class."""
    rng = random.Random(seed)
    lines = rng.choice(START), *rng.choices(MIDDLE, k=rng.randint(0, 3))
    lines += (f"return {rng.choice(END)}",)
    torch.manual_seed(seed)
    (model, _), plain = with_reference(block_of(*lines), device), block_of(*lines)
    plain.to(device, torch.float64).load_state_dict(model.state_dict())
    return convert_sync_batchnorm(model, fuse=True, fold=rng.choice([True, "always"])), plain, rng


def torch_takes(plain, x):
    """It refuses some changes in place."""
    try:
        copy.deepcopy(plain)(x.clone().requires_grad_()).sum().backward()
    except RuntimeError:
        return False
    return True


@pytest.mark.slow
def test_random_blocks_that_change_between_steps(device):
    fused = 0
    for seed, first in enumerate(CHANGES):
        model, plain, rng = random_blocks(seed, device)
        x = image(device)
        for change in None, first, rng.choice(CHANGES):
            change and (change(model), change(plain))
            if not torch_takes(plain, x):
                break
            assert_same_step(model, plain, x)
            fused += bool(ran_fused(model))
    assert fused > 2 * len(CHANGES)


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_each_change_is_noticed(change):
    lines = (
        "z = self.act(self.bn(self.conv(x)) + x)",
        "z = self.scale(self.prelu(self.drop(self.shortcut(z))), self.gain)",
        "if self.flag: z = z * 3",
        "if self.extra is not None: z = self.extra(z)",
        "return curve(z)",
    )
    (model, _), plain, x = with_reference(block_of(*lines)), block_of(*lines).double(), image()
    convert_sync_batchnorm(model, fuse=True)(x.clone().requires_grad_())
    assert ran_fused(model) == {"bn": "add+relu", "shortcut.1": "prelu"}
    plain.load_state_dict(model.state_dict())
    change(model), change(plain)
    assert_same_step(model, plain, x)


def test_a_second_use_on_another_branch(device):
    lines = "z = self.bn(x)", "y = curve(z)", "if self.flag: y = y + z", "return y"
    model, plain = with_reference(block_of(*lines), device)
    assert fused_layers(convert_sync_batchnorm(model, fuse=True)) == {"bn": "silu"}
    model.flag = plain.flag = True
    assert_same_step(model, plain, image(device))
    assert ran_fused(model) == {}


def _ranks_that_differ(device):
    rank, compared = dist.get_rank(), 0
    for seed in range(100, 110):
        model, plain, _ = random_blocks(seed, device)
        if not torch_takes(plain, x := image(device)):
            continue
        if rank and seed % 2:
            model.register_forward_hook(lambda *_: None)
        elif rank:
            model = convert_sync_batchnorm(copy.deepcopy(plain))
        own, whole = x.chunk(2)[rank].clone().requires_grad_(), x.requires_grad_()
        y, expected = model(own), plain(whole)
        y.sin().sum().backward(), expected.sin().sum().backward()
        torch.testing.assert_close(
            (y, own.grad, dict(model.named_buffers())),
            (expected.chunk(2)[rank], whole.grad.chunk(2)[rank], dict(plain.named_buffers())),
        )
        compared += 1

    # The residual alone needs a gradient, so an unfused rank has nothing to exchange in backward.
    model, _ = with_reference(block_of("r = self.conv(x)", "return F.relu(self.bn(x) + r)"), device)
    model.bn.requires_grad_(False)
    convert_sync_batchnorm(model, fuse=bool(rank))(image(device)).sum().backward()
    dist.all_reduce(total := torch.ones(1, device=device))
    return compared, total.item()


@pytest.mark.slow
def test_two_ranks_of_which_one_fuses(ranks_on_device, device):
    for compared, total in ranks_on_device(2).run(_ranks_that_differ, device):
        assert compared > 6 and total == 2


@pytest.mark.parametrize(
    "line",
    [
        "self.calls += 1",
        "global count; count = 1",
        "if self.drop(x) is x: z = z * 2",
        "y = self.drop(x)\n    if y is None: z = z * 2",
        "if self.shortcut: z = z * 2",
        "z = z * self.conv.in_channels",
        "z = Doubled.apply(z)",
        "z = z * x.dim()",
        "z = torch.cat([z, x])",
        "with torch.no_grad(): y = z * 2\n    z = z + y",
        "try: z = z / 2\n    except TypeError: pass",
        "z = z * (3 if torch.compiler.is_compiling() else 2)",
        "z = z * __import__('random').Random(self.calls).random(); self.calls += 1",
        "z = z * float(z.detach().mean())",
        "z = z * torch.rand(())",
    ],
)
def test_python_around_the_layer_runs_as_written(line):
    model, plain = with_reference(block_of("z = self.act(self.bn(x))", line, "return z"))
    convert_sync_batchnorm(model, fuse=True)
    for _ in range(2):
        assert_same_step(model, plain, image())
    assert model.calls == plain.calls and ran_fused(model) == {"bn": "relu"}


class Meddler(nn.Module):
    def forward(self, x):
        for block in self.victims:
            block.flag = True
        return x


def test_a_part_that_changes_its_block_during_the_call():
    model = block_of("z = self.extra(self.act(self.bn(x)))", "return z * 2 if self.flag else z")
    model.extra = Meddler()
    model.extra.victims = [model]
    model, plain = with_reference(model)
    assert_same_step(convert_sync_batchnorm(model, fuse=True), plain, image())
    assert model.flag


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_global_hooks_and_modes_see_every_call():
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            y = function(*args, **(kwargs or {}))
            return y + 1 if function is F.relu else y

    model, plain = with_reference(block_of("return F.relu(self.bn(x))"))
    convert_sync_batchnorm(model, fuse=True)
    hooks, x = nn.modules.module, image()
    for make in (
        Mode,
        lambda: hooks.register_module_forward_hook(lambda _, __, y: y + 1),
        lambda: hooks.register_module_full_backward_pre_hook(lambda _, dy: (dy[0] * 2,)),
    ):
        assert_same_step(model, plain, x)
        assert ran_fused(model) == {"bn": "relu"}
        with make():
            assert_same_step(model, plain, x)


def test_a_hook_that_comes_and_goes():
    model, x = convert_sync_batchnorm(BasicBlock(4, 4).double(), fuse=True), image()
    for _ in range(3):
        seen = []
        with model.bn1.register_forward_hook(lambda _, __, y, seen=seen: seen.append(y * 1)):
            model(x)
        model(x)
        assert len(seen) == 1 and seen[0].min() < 0 and ran_fused(model)["bn1"] == "relu"


def test_a_replica_runs_its_own_parts():
    model, plain = with_reference(BasicBlock(4, 4))
    convert_sync_batchnorm(model, fuse=True)(x := image())
    replica = model._replicate_for_data_parallel()
    replica.relu = plain.relu = nn.Tanh()
    torch.testing.assert_close(replica(x), plain(x))


def test_a_graph_does_not_keep_the_model_alive():
    model = convert_sync_batchnorm(BasicBlock(4, 4).double(), fuse=True)
    model(image()).sum().backward()
    weight, model = weakref.ref(model.conv1.weight), None
    gc.collect()
    assert weight() is None


@pytest.mark.slow
@pytest.mark.parametrize("way", ["whole", "broken", "in place", "by __call__", "own __call__"])
def test_compiling_a_model_that_has_run(way):
    class Broken(nn.Sequential):
        def forward(self, x):
            for block in self:
                torch._dynamo.graph_break()
                x = block(x)
            return x

    class OwnCall(BasicBlock):
        def __call__(self, x):
            return super().__call__(x)

    model, plain = with_reference((OwnCall if way == "own __call__" else BasicBlock)(4, 4))
    convert_sync_batchnorm(model, fuse=True)(x := image()), plain(x)
    torch.compiler.reset()
    backend = fusing_backend(graphs := [])
    if way == "in place":
        model.compile(backend=backend, fullgraph=True)
    run = {
        "whole": torch.compile(model, backend=backend, fullgraph=True).forward,
        "own __call__": torch.compile(lambda x: model(x), backend=backend, fullgraph=True),
        "broken": torch.compile(Broken(model), backend=backend),
        "by __call__": torch.compile(lambda x: model.__call__(x), backend=backend, fullgraph=True),
    }
    assert_same_step(model, plain, x, run.get(way))
    assert len(graphs) == 1 and "relu(" not in graphs[0]


def test_instances_share_the_guards_of_their_class_but_not_of_their_own():
    class Scale(nn.Module):
        def forward(self, x):
            return 2 * x

    model = convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(3), Scale(), Scale()), fuse=True)
    x = torch.randn(4, 3, dtype=torch.float64)
    z = nn.functional.batch_norm(x, None, None, training=True)
    torch.testing.assert_close(model(x), 4 * z)
    model[2].__class__ = nn.Identity
    torch.testing.assert_close(model(x), 2 * z)
    model[2].__class__, Scale.forward = Scale, lambda self, x: 3 * x
    torch.testing.assert_close(model(x), 9 * z)
