"""Code that takes a rank's rows for the whole is stopped by name."""

import copy
import io
import warnings

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import trainops
from tests.trainops.loss.reference import own_classes
from tests.trainops.training.test_sharded_steps import Model
from trainops import ShardedClassifier, SparseSGD
from trainops.head.shards import _lone_saves
from trainops.runtime import _hosts

pytestmark = pytest.mark.slow


def backward(model, device="cpu"):
    model(torch.randn(4, 5, device=device), torch.arange(4, device=device)).backward()
    return model


def foreign_clipping(device):
    for model in Model().to(device), copy.deepcopy(Model().to(device)):
        backward(model, device)
        nn.utils.clip_grad_norm_(model.backbone.parameters(), 1.0)  # as insightface does
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        nn.utils.clip_grad_norm_(model.parameters(), float("inf"))  # to log the norm
        with pytest.raises(RuntimeError, match=r"Use trainops\.clip_grad_norm_"):
            nn.utils.clip_grad_norm_(model.parameters(), 1e9)  # before it first has an effect

    model = backward(Model().to(device), device)
    model.head.weight.grad.mul_(1 / model.head.weight.grad.norm())
    with pytest.raises(RuntimeError, match="different factors"):
        torch.optim.SGD(model.parameters()).step()

    model = backward(Model(bias=True).to(device), device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    trainops.clip_grad_norm_(model, 0.01)
    assert type(copy.deepcopy(model.head.weight.grad)) is torch.Tensor
    optimizer.step()
    for _ in range(2):  # nothing of the watch is left
        assert {type(p.grad) for p in model.parameters()} == {torch.Tensor}
        optimizer.zero_grad()
        backward(model, device)


def test_clipping_by_one_ranks_norm(ranks_on_device, device):
    ranks_on_device(2).run(foreign_clipping, device)


def mixing_wrappers():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = backward(Model(8))
    before = model.head.weight.clone()
    with pytest.raises(RuntimeError, match="would copy one rank's classes"):
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1.0).step()
    assert torch.equal(model.head.weight, before)
    ZeroRedundancyOptimizer(model.backbone.parameters(), torch.optim.SGD, lr=1.0).step()
    with pytest.warns(UserWarning, match="Adafactor sees only"):
        torch.optim.Adafactor(model.parameters()).step()
    with pytest.raises(TypeError, match="ignored_params"):
        fully_shard(Model(8), mesh=init_device_mesh("cpu", (2,)))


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


def saves(folder):
    _lone_saves._PATIENCE_SECONDS, _hosts._ARRIVAL_SECONDS, rank = 0.05, 0.05, dist.get_rank()
    try:
        # Each case has a number of classes of its own, by which a save is remembered.
        for classes, whole in (101, False), (102, True):
            model = Model(classes)
            if rank == 0:
                copy.deepcopy(model)
                with pytest.warns(UserWarning, match="in no file"):
                    torch.save(model if whole else model.state_dict(), io.BytesIO())
                with pytest.raises(RuntimeError, match="in no file"):
                    torch.optim.SGD(backward(model).parameters()).step()
            else:
                torch.optim.SGD(backward(model).parameters()).step()

        model = Model(103)
        for turn in range(2):
            if turn == rank:
                with warnings.catch_warnings(action="ignore"):
                    torch.save(model.state_dict(), folder / f"{rank}.pt")
            dist.barrier()
        torch.optim.SGD(backward(model).parameters()).step()
        model.load_state_dict(torch.load(folder / f"{rank}.pt"))
        if rank == 0:
            with pytest.raises(RuntimeError, match="Call it on every rank"):
                trainops.whole_state_dict(model)
        dist.barrier()
    finally:
        _lone_saves._PATIENCE_SECONDS, _hosts._ARRIVAL_SECONDS = 5.0, 120.0


def test_a_save_on_one_rank_is_noticed_and_saves_in_turn_work(ranks, tmp_path):
    ranks(2).run(saves, tmp_path)


def through_safetensors(file, save):
    torch.manual_seed(save)
    model = Model(bias=True)
    if save:
        with pytest.raises(RuntimeError, match="whole_state_dict"):
            safetensors.torch.save(model.state_dict())
        state = trainops.whole_state_dict(model)
        if dist.get_rank() == 1:
            safetensors.torch.save_file(state, file)
    else:
        safetensors.torch.load_model(model, file)
    return model.head.weight.tolist()


def test_safetensors_saves_and_resumes(ranks, tmp_path):
    saved = ranks(2).run(through_safetensors, tmp_path / "model", True)
    loaded = ranks(3).run(through_safetensors, tmp_path / "model", False)
    assert [row for rows in loaded for row in rows] == [row for rows in saved for row in rows]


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
    model = Model(8)
    nn.init.normal_(model.head.weight)
    with pytest.warns(UserWarning, match="start with the same weights"):
        backward(model)


def test_init_does_not_depend_on_the_ranks_and_equal_shards_warn(ranks_on_device, ranks, device):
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
