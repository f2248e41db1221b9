"""One module captured inside a loop that stays eager."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import trainops
from tests.trainops.batchnorm.reference import assert_same_step, with_reference
from trainops.replay import _trial

from .rig import STEPS, compare, small_resnet
from .stand_in import replaying_on_the_cpu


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "loop", [a_loss_that_depends_on_the_data, a_block_in_the_middle, two_calls_before_one_backward]
)
def test_equals_the_eager_loop(ranks_on_device, device, loop):
    compare(loop, device)
    if loop is not two_calls_before_one_backward:
        ranks_on_device(2).run(compare, loop, device)


@pytest.fixture(autouse=True)
def stand_in():
    with replaying_on_the_cpu():
        yield


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.auxiliary = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x, scale=1.0):
        return {"main": self.main(x) * scale, "auxiliary": self.auxiliary(x), "best": x.argmax(1)}


def test_unused_outputs_and_autocast(device):
    plain = TwoHeads().to(device)
    model = trainops.capture_module(copy.deepcopy(plain), strict=True)
    for index in range(10):
        x, results = torch.randn(4, 3, device=device), []
        for module in model, plain:
            module.zero_grad()
            leaf = x.clone().requires_grad_()
            with torch.autocast(device, torch.bfloat16):
                outputs = module(leaf, scale=2.0)
            outputs["main" if index < 6 else "auxiliary"].sum().backward()
            results.append([outputs, leaf.grad, [p.grad for p in module.parameters()]])
        torch.testing.assert_close(*results)
    assert (model.forward.stats.replays, model.forward.stats.captures) == (8, 2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_weights_gradients_under_autocast(device, layout):
    """All values are small integers, which bf16 holds exactly."""
    layers = [nn.Conv2d(8, 8, size, padding=size // 2, bias=False) for size in (1, 3, 1, 3, 1)]
    model = nn.Sequential(*layers).to(device, memory_format=layout)
    for layer in layers:
        nn.init.dirac_(layer.weight)
    plain = copy.deepcopy(model).double()
    trainops.capture_module(model, strict=True)
    for _ in range(5):
        x, upstream = torch.randint(-1, 2, (2, 2, 4, 4, 8), device=device).movedim(-1, 2)
        model.zero_grad(), plain.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            y = model(x.float())
        y.backward(upstream.bfloat16())
        plain(x.double()).backward(upstream.double())
        for ours, wanted in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, wanted.grad.float())
            assert ours.grad.is_contiguous(memory_format=layout)
    assert model.forward.stats.replays == 3


def warmed(module, x, **options):
    """Its next call is replayed."""
    trainops.capture_module(module.to(x), **options)
    for _ in range(3):
        module(x).sum().backward()
    assert module.forward.stats.replays == 1
    return module


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh())


def test_what_autograd_refuses_is_refused(device):
    model = warmed(mlp(), x := torch.randn(4, 3, device=device))
    (loss := model(x).sum()).backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()
    loss = model(x).sum()
    nn.init.zeros_(model[2].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def two_backwards_around_a_write(model, x):
    """As in a GAN whose optimiser writes through `.data`."""
    model.zero_grad()
    (loss := model(x).sum()).backward(retain_graph=True)
    model[0].weight.data.mul_(0.5)
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_write_through_data_between_two_backwards(device):
    model, plain = with_reference(mlp(), device)
    trainops.capture_module(model)
    for x in torch.randn(5, 4, 3, dtype=torch.float64, device=device):
        torch.testing.assert_close(*(two_backwards_around_a_write(m, x) for m in (model, plain)))
    with pytest.raises(RuntimeError, match="has since been changed in place"):
        two_backwards_around_a_write(warmed(mlp(), x), x)


WRITES = {
    "signs": lambda model, _: model[0].weight.data.neg_(),
    "order": lambda model, _: model[0].weight.data.copy_(model[0].weight.flip(0)),
    "one bit": lambda model, _: model[0].weight.data.view(torch.int32)[0, :1].bitwise_xor_(1),
    "input": lambda _, x: x.data.neg_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_no_call_is_computed_again_from_other_values(device, write):
    model = warmed(mlp(), x := torch.randn(4, 3, device=device, requires_grad=True))
    (loss := model(x).sum()).backward(retain_graph=True)
    WRITES[write](model, x)
    with pytest.raises(RuntimeError, match="has since been changed in place"):
        loss.backward()


def test_a_call_is_computed_again_from_its_own_copy_of_an_input(device):
    model, plain = with_reference(nn.Sequential(nn.Tanh(), mlp()), device)
    trainops.capture_module(model)
    for x in torch.randn(3, 4, 3, dtype=torch.float64, device=device):
        model(x.clone().requires_grad_()).sum().backward()
    results = []
    for module in model, plain:
        loss = module(leaf := x.clone().requires_grad_()).sum()
        leaf.data.add_(1)
        results.append(torch.autograd.grad(loss, leaf))
    assert model.forward.stats.replays == 2
    torch.testing.assert_close(*results)


def test_a_table_that_is_too_large_to_check_stays_eager(device, monkeypatch):
    monkeypatch.setattr(_trial, "_MOST_GUARDED_BYTES", 1 << 10)
    model = trainops.capture_module(nn.Sequential(nn.Embedding(100, 3), mlp()).to(device))
    for _ in range(5):
        model(torch.arange(4, device=device)).sum().backward()
    assert model.forward.stats.replays == 0
    assert "too large to check in each step" in str(trainops.fusion_report(model))


def test_a_container_that_is_never_called(device):
    class Blocks(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.blocks = nn.BatchNorm1d(3), nn.Sequential(mlp(), mlp())

        def forward(self, x):
            return sum(block(self.stem(x)) for block in self.blocks)

    model, plain = with_reference(Blocks(), device)
    trainops.capture_module(trainops.convert_sync_batchnorm(model, fuse=True).blocks)
    for _ in range(4):
        assert_same_step(model, plain, torch.randn(4, 3))
    replays = trainops.fusion_report(model).replays
    assert [replays[f"blocks.{i}"][0][-8:] for i in range(2)] == ["replayed"] * 2


def test_other_sizes_at_the_same_address(device):
    model, plain = with_reference(mlp(), device)
    trainops.capture_module(model)
    memory = torch.randn(9, 3, dtype=torch.float64, device=device)
    with torch.no_grad():
        for x in memory[:2], *[memory[:4]] * 4, memory[:6], memory[:6]:
            torch.testing.assert_close(model(x), plain(x))
    assert model.forward.stats.replays == 3


def test_an_argument_that_is_written_to(device):
    class Writes(nn.Linear):
        def forward(self, x, total):
            total.add_(1)
            return super().forward(x * 2)

    model, plain = with_reference(Writes(3, 3), device)
    trainops.capture_module(model)
    for index in range(6):
        results = []
        for module in model, plain:
            x = torch.full((2, 3), index, dtype=torch.float64, device=device)
            total = x[:] if index == 4 else x.clone()
            with torch.no_grad():
                results.append([module(x, total), total, total._version > 0])
        torch.testing.assert_close(*results)
    assert model.forward.stats.replays == 3


def test_forward_derivatives(device):
    model, plain = with_reference(mlp(), device)
    trainops.capture_module(model)
    for _ in range(4):
        x, tangent = torch.randn(2, 4, 3, dtype=torch.float64, device=device)
        with torch.no_grad(), forward_ad.dual_level():
            dual = forward_ad.make_dual(x, tangent)
            torch.testing.assert_close(*(forward_ad.unpack_dual(m(dual)) for m in (model, plain)))


def test_deleting_the_forward_undoes_it(device):
    model = warmed(mlp(), x := torch.randn(4, 3, device=device))
    assert "Replayed" in model(x).grad_fn.name()
    del model.forward
    assert "Tanh" in model(x).grad_fn.name()


@pytest.mark.parametrize("strict", [False, True])
def test_it_says_when_nothing_is_replayed(device, strict):
    model = trainops.capture_module(nn.LSTM(3, 3).to(device), strict=strict)
    told = pytest.raises if strict else pytest.warns
    with told(trainops.CaptureError if strict else RuntimeWarning, match="LSTM.*found no graph"):
        for _ in range(30):
            model(torch.randn(2, 4, 3, device=device))


def test_sizes_that_never_come_again_are_never_recorded(device):
    model = trainops.capture_module(mlp().to(device), max_graphs=4)
    with pytest.warns(RuntimeWarning, match="no size of its inputs has come twice"):
        for rows in range(2, 40):
            model(torch.randn(rows, 3, device=device)).sum().backward()
    assert model.forward.stats.captures == 0


def test_recording_stops_where_it_does_not_pay(device):
    model = trainops.capture_module(mlp().to(device), max_graphs=2)
    with pytest.warns(RuntimeWarning, match="change too often"):
        for index in range(400):
            model(torch.randn(2 + index % 9, 3, device=device)).sum().backward()
    assert model.forward.stats.captures < 120 and model.forward.stats.graphs <= 2


def test_forty_sizes_are_each_recorded_once(device):
    model = trainops.capture_module(mlp().to(device), strict=True)
    for index in range(160):
        model(torch.randn(2 + index % 40, 3, device=device)).sum().backward()
    stats = model.forward.stats
    assert stats.captures == stats.graphs == 40 and stats.replays > 115


@torch.library.custom_op("tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    COUNT.append(len(COUNT))
    return x * len(COUNT)


COUNT = []
counted.register_fake(torch.empty_like)


def test_an_op_of_the_users_runs_in_every_call(device):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = mlp(), mlp()

        def forward(self, x):
            return self.second(counted(self.first(x)))

    plain, x = Counting().to(device), torch.randn(4, 3, device=device)
    model, results = trainops.capture_module(copy.deepcopy(plain), strict=True), []
    for module in model, plain:
        COUNT.clear()
        with torch.no_grad():
            results.append([module(x) for _ in range(5)])
    torch.testing.assert_close(*results)
    first, own, last = trainops.fusion_report(model).replays[""]
    assert first.endswith("replayed") and last.endswith("replayed")
    assert "counted" in own and "may do more than launch kernels" in own and __file__ in own


def test_a_recording_that_fails_changes_nothing(device):
    class Waits(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return y @ torch.linalg.inv(
                y.T @ y + torch.eye(3, device=x.device)
            )  # it reads a status

    model, plain = with_reference(Waits(nn.BatchNorm1d(3), nn.Dropout(), mlp()), device)
    trainops.capture_module(model)
    with pytest.warns(RuntimeWarning, match="CUDA cannot record it"):
        for _ in range(5):
            assert_same_step(model, plain, torch.randn(4, 3))
    assert model.forward.stats.replays == 0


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
