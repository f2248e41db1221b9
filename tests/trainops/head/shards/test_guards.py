"""Code that takes a rank's rows for the whole is stopped by name."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import trainops
from tests.trainops.loss.reference import own_classes
from tests.trainops.training.test_sharded_steps import Model
from trainops import ShardedClassifier, SparseSGD
from trainops.runtime import _hosts

pytestmark = pytest.mark.slow


def backward(model, device="cpu"):
    model(torch.randn(4, 5, device=device), torch.arange(4, device=device)).backward()
    return model


def mixing_wrappers():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = backward(Model(8))
    before = model.head.weight.clone()
    with pytest.raises(RuntimeError, match="would copy one rank's classes"):
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1.0).step()
    assert torch.equal(model.head.weight, before)
    ZeroRedundancyOptimizer(model.backbone.parameters(), torch.optim.SGD, lr=1.0).step()
    with pytest.raises(TypeError, match="ignored_params"):
        fully_shard(Model(8), mesh=init_device_mesh("cpu", (2,)))


def mixing_optimisers():
    from timm import optim as timm

    for kind in torch.optim.Adafactor, torch.optim.Muon, timm.Lamb, timm.NvNovoGrad, Normalised:
        before = (model := backward(Model(8))).head.weight.clone()
        with pytest.raises(RuntimeError, match=f"{kind.__name__} sees only this rank's classes"):
            kind(model.head.parameters(), lr=0.0).step()  # as a warm-up starts
        assert torch.equal(model.head.weight, before)
    with pytest.raises(RuntimeError, match="Lars sees only"):
        timm.Lars(model.parameters(), weight_decay=0.1).step()
    # Without weight decay, LARS is SGD. The last one draws noise.
    for kind in timm.Lars, timm.Lion, timm.AdaBelief, timm.Adan, torch.optim.Rprop, Noisy:
        before, draws = (model := backward(Model(8))).head.weight.clone(), torch.get_rng_state()
        kind(model.parameters(), lr=0.1).step()
        assert not torch.equal(model.head.weight, before)
        assert torch.equal(torch.get_rng_state(), draws) == (kind is not Noisy)


class Normalised(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def direction(self, gradient):
        return gradient / gradient.norm()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(self.direction(parameter.grad), alpha=group["lr"])


class Noisy(Normalised):
    def direction(self, gradient):
        return gradient + torch.randn_like(gradient)


def test_an_optimiser_is_refused_by_what_it_does_and_not_by_its_name(ranks):
    ranks(2).run(mixing_optimisers)


def test_optimisers_and_wrappers_that_mix_ranks(ranks):
    ranks(2).run(mixing_wrappers)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_sparse_gradients_with_an_optimiser_that_cannot_use_them(kind):
    model = backward(Model(40, sample_rate=0.5, sparse_grad=True))
    with pytest.raises(RuntimeError, match=r"sparse_grad=True\. Give the head trainops\.SparseSGD"):
        kind(model.parameters(), weight_decay=0.1).step()


def plain_scaler(device):
    head = ShardedClassifier(2, 4, device=device)  # alone: no backbone spreads the overflow
    head.weight.data.zero_()
    optimizer, scaler = SparseSGD(head.parameters(), 0.1), torch.amp.GradScaler(device, 2.0**17)
    for skipped in True, False:  # only the target's gradient, 3/4 of the scale, passes 65,504
        optimizer.zero_grad()
        rows = 1 - dist.get_rank()
        with torch.autocast(device, torch.float16):
            loss = head(torch.ones(rows, 2).to(device), torch.zeros(rows).long().to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2.0**16 and head.weight.any() != skipped


def test_torchs_plain_scaler_skips_on_all_ranks(ranks_on_device, device):
    ranks_on_device(2).run(plain_scaler, device)


def marked_under_a_plain_scaler(device):
    rank, table = dist.get_rank(), nn.Embedding(2, 3, device=device)
    trainops.mark_sharded(table, 4).weight.data.mul_(torch.arange(3.0, device=device) + rank)
    optimizer, scaler = torch.optim.SGD(table.parameters(), 0.1), torch.amp.GradScaler(device, 4.0)
    for skipped in True, False:
        before = table.weight.clone()
        optimizer.zero_grad()
        scaler.scale(table.weight.sum() * (torch.inf if skipped and rank else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2 and torch.equal(table.weight, before) == skipped


def test_an_overflow_in_a_marked_module_reaches_all_ranks(ranks_on_device, device):
    ranks_on_device(2).run(marked_under_a_plain_scaler, device)


def picking_rows():
    head, whole = ShardedClassifier(3, 40), torch.randn(40, 3)
    weight, before, first = head.state_dict()["weight"], head.weight.clone(), torch.arange(10)
    for attempt in (
        lambda: weight.__setitem__(slice(10), whole[:10]),
        lambda: weight.__setitem__(first, 0),
        lambda: weight.data[3],
        lambda: weight.narrow(0, 0, 10),
        lambda: weight.index_fill_(0, first, 0),
        lambda: weight.index_select(-2, first),
        lambda: weight.chunk(2),
    ):
        with pytest.raises(IndexError, match="cannot be picked by number"):
            attempt()
    assert torch.equal(weight[:, :2], before[:, :2]) and torch.equal(weight[:], before)
    weight.copy_(whole)
    assert torch.equal(head.weight, whole[own_classes(40)])


def test_rows_of_a_state_dict_cannot_be_picked_by_number(ranks):
    ranks(2).run(picking_rows)


def initialised(device):
    torch.manual_seed(1)
    head = ShardedClassifier(2048, 2500, init=lambda w: nn.init.normal_(w, std=3), device=device)
    whole = head.gather("cpu").weight
    assert whole.std().item() == pytest.approx(3, rel=0.01)
    assert len(whole[:, :4].unique(dim=0)) == 2500
    return whole[:, ::1024].tolist(), torch.rand(1).item()


def equal_shards():
    with warnings.catch_warnings(action="error"):
        backward(Model())
        backward(Model(init=nn.init.zeros_))
        backward(Model(init=lambda rows: rows.copy_(torch.arange(4.0))))
    for classes, init in (8, nn.init.normal_), (7, nn.init.xavier_uniform_):  # whose scales differ
        init((model := Model(classes)).head.weight)
        with pytest.raises(RuntimeError, match="classes have the same weights"):
            backward(model)
    torch.manual_seed(0)  # shards of unequal sizes have drawn unequal amounts
    nn.init.normal_((model := backward(Model(8))).head.weight)  # after a dry run
    table = trainops.mark_sharded(nn.Embedding(4, 3), 8)
    for module in model, table:
        with pytest.raises(RuntimeError, match="classes have the same weights"):
            torch.optim.SGD(module.parameters()).step()


def test_init_does_not_depend_on_the_ranks_and_equal_shards_are_refused(
    ranks_on_device, ranks, device
):
    assert ranks_on_device(2).run(initialised, device) == 2 * [initialised(device)]
    ranks(2).run(equal_shards)
    with pytest.raises(ValueError, match="in place"):
        ShardedClassifier(2, 2, init=torch.randn_like)


def sizes_through_a_twin():
    group = dist.new_group(backend="gloo")
    _hosts._twins[group] = _hosts._gloo_twin(group, torch.device("cpu"))
    assert _hosts._twins[group] and _hosts.largest(3 + dist.get_rank(), group, None) == 4


def test_the_hosts_exchange_sizes_among_themselves(ranks):
    ranks(2).run(sizes_through_a_twin)


def behind_a_busy_gpu():
    head = ShardedClassifier(4, 8, device="cuda")
    features, target = torch.randn(2, 4).cuda(), torch.arange(2).cuda()
    for busy in 0, 0, 10**9:
        torch.cuda.synchronize()
        torch.cuda._sleep(busy)
        dist.all_reduce(features)  # as a backbone's SyncBN does
        (backbone := torch.cuda.Event()).record()
        head(features, target)
    assert not backbone.query()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_the_exchange_of_sizes_does_not_wait_for_the_backbone(ranks):
    ranks(2, "nccl").run(behind_a_busy_gpu)


@pytest.mark.gpu
def test_bf16_backward_without_the_widening_product(monkeypatch):
    from tests.trainops.head.test_classifier import check_step
    from trainops.head._chunks import _widens

    check_step("cuda", [8], 40, torch.float32, torch.bfloat16)  # loads the kernels
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    _widens.cache_clear()
    try:
        assert not _widens(torch.device("cuda", 0), torch.bfloat16)
        check_step("cuda", [8], 40, torch.float32, torch.bfloat16)
    finally:
        _widens.cache_clear()
