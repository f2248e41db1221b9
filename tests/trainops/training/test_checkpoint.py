import copy
import io
import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.trainops.loss.reference import own_classes, place, run_on
from trainops import (
    ShardedClassifier,
    SparseSGD,
    clip_grad_norm_,
    exclude_from_ddp,
    load_checkpoint,
    local_state_dict,
    save_checkpoint,
)

from .test_sharded_steps import Model

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def train(device, steps, classes=7, load=None, save=None, fsdp=False):
    """Runs `steps` on the same global batches at any number of ranks. Returns the whole head."""
    torch.manual_seed(0 if load is None else 1)
    model = wrapped = Model(classes, bias=True).to(device, torch.float64)
    if fsdp:
        fully_shard(model.backbone, mesh=init_device_mesh(device, (place()[1],)))
    elif dist.is_initialized():
        wrapped = DistributedDataParallel(exclude_from_ddp(model))
    optimizers = [
        torch.optim.SGD(model.backbone.parameters(), lr=0.1, momentum=0.9),
        torch.optim.Adam(model.head.parameters(), lr=0.1 if load is None else 99),
    ]
    if load is not None:
        assert load_checkpoint(load, wrapped, optimizers) == {"next": [steps[0]]}
    for step in steps:
        torch.manual_seed(step)
        batch = torch.randn(8, 5).double(), torch.randint(classes, (8,))
        rank, size = place()
        wrapped(*(part[rank::size].to(device) for part in batch)).backward()
        clip_grad_norm_(wrapped, 0.1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    if save is not None:
        save_checkpoint(save, wrapped, optimizers, extra={"next": [steps[-1] + 1]})
    return model.head.gather().weight.tolist()


@pytest.mark.parametrize(
    ("classes", "saved_on", "loaded_on"), [(7, 2, 3), (7, 2, 1), (7, 1, 2), (2, 3, 2), (2, 2, 3)]
)
@pytest.mark.slow
def test_resuming_on_other_ranks_equals_an_unbroken_run(
    ranks_on_device, device, tmp_path, classes, saved_on, loaded_on
):
    run_on(ranks_on_device, saved_on, train, device, range(2), classes, save=tmp_path)
    resumed = run_on(ranks_on_device, loaded_on, train, device, range(2, 5), classes, load=tmp_path)
    torch.testing.assert_close(resumed[0], train(device, range(5), classes), rtol=0, atol=1e-10)


@pytest.mark.slow
def test_resuming_with_an_fsdp_backbone(ranks, tmp_path):
    ranks(2).run(train, "cpu", range(2), save=tmp_path, fsdp=True)
    resumed = ranks(3).run(train, "cpu", range(2, 5), load=tmp_path, fsdp=True)
    torch.testing.assert_close(resumed[0], train("cpu", range(5)), rtol=0, atol=1e-10)


def test_torchs_own_reader_sees_the_documented_keys_and_a_whole_head(ranks, tmp_path):
    weight = ranks(2).run(train, "cpu", range(1), save=tmp_path / "saved")[0]
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    assert whole["trainops_checkpoint_version"] == 2 and whole["extra"] == ({"next": [1]},)
    assert whole["model"].keys() == Model(bias=True).state_dict().keys()
    assert whole["model"]["head.weight"].tolist() == weight
    assert whole["optimizers"]["1"]["state"]["0"]["exp_avg"].shape == (7, 4)


def test_version_one_written_by_hand_still_loads(tmp_path):
    weight, momentum = torch.randn(2, 3, 2)
    groups = [{"lr": 0.5, "momentum": 0.9, "weight_decay": 0.0, "params": [0]}]
    stored = {
        "trainops_checkpoint_version": torch.tensor(1),
        "model.weight": weight,
        "optimizers.0.state.0.momentum_buffer": momentum,
        "optimizers.0.param_groups": (groups,),
        "extra": ("note",),
    }
    dcp.save(stored, checkpoint_id=tmp_path)
    head = ShardedClassifier(2, 3)
    optimizer = SparseSGD(head.parameters(), lr=0.1)
    assert load_checkpoint(tmp_path, head, optimizer) == "note"
    assert torch.equal(head.weight, weight) and optimizer.param_groups[0]["lr"] == 0.5
    assert torch.equal(optimizer.state[head.weight]["momentum_buffer"], momentum)


def load_as_eight_classes(directory):
    model = Model(8, bias=True)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"saved with shape \(7,.*model's is \(8,"):
        load_checkpoint(directory, model)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_another_number_of_classes_is_an_error_and_changes_nothing(ranks, tmp_path):
    ranks(2).run(train, "cpu", range(1), save=tmp_path)
    ranks(3).run(load_as_eight_classes, tmp_path)
    load_as_eight_classes(tmp_path)


def sparse_state(directory, optimizer_type, save):
    head = ShardedClassifier(4, 7, sample_rate=0.9, sparse_grad=True)
    options = {} if optimizer_type is torch.optim.SparseAdam else {"momentum": 0.9}
    optimizer = optimizer_type(head.parameters(), lr=0.1, **options)

    def step():
        optimizer.zero_grad()
        head(torch.randn(2, 4), torch.tensor([0, 6])).backward()
        optimizer.step()

    if save:
        step()
        save_checkpoint(directory, head, optimizer)
    else:
        load_checkpoint(directory, head, optimizer)
    state = optimizer.state[head.weight]
    rows = state.get("exp_avg", state.get("momentum_buffer")).to_dense().tolist()
    step()
    return rows


@pytest.mark.parametrize("optimizer", [SparseSGD, torch.optim.SparseAdam, torch.optim.SGD])
def test_the_state_of_sparse_optimisers_follows_the_classes(ranks, tmp_path, optimizer):
    saved = ranks(2).run(sparse_state, tmp_path, optimizer, save=True)
    loaded = ranks(3).run(sparse_state, tmp_path, optimizer, save=False)
    assert [row for rows in loaded for row in rows] == [row for rows in saved for row in rows]


class Kills:
    """Ends the process when the save comes to write it."""

    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def killed_while_saving(directory):
    save_checkpoint(directory, Model(bias=True), extra=Kills())


def test_a_killed_save_leaves_the_last_one_and_the_next_tidies_up(tmp_path):
    (tmp_path / "data-of-the-user").mkdir()
    train("cpu", range(2), save=tmp_path)
    process = multiprocessing.get_context("forkserver").Process(
        target=killed_while_saving, args=(tmp_path,)
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(list(tmp_path.iterdir())) == 5
    assert train("cpu", range(2, 4), load=tmp_path, save=tmp_path) == train("cpu", range(4))
    assert len(list(tmp_path.iterdir())) == 3 and (tmp_path / "data-of-the-user").exists()


def failing_save(directory):
    with pytest.raises(Exception, match=r"pickle|local object"):
        save_checkpoint(directory, Model(bias=True), extra=lambda: None)


def test_a_failed_save_raises_on_every_rank_and_leaves_the_last_one(ranks, tmp_path):
    train("cpu", range(2), save=tmp_path)
    ranks(2).run(failing_save, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert train("cpu", range(2, 4), load=tmp_path) == train("cpu", range(4))


def test_what_does_not_fit_is_refused(tmp_path):
    model = Model()
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        load_checkpoint(tmp_path, model)
    optimizer = torch.optim.SGD(model.parameters())
    save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(ValueError, match=r"lacks 1 keys \['head.bias'\]"):
        load_checkpoint(tmp_path, Model(bias=True))
    with pytest.raises(ValueError, match="only 1 optimisers"):
        load_checkpoint(tmp_path, model, [optimizer, optimizer])
    with pytest.raises(ValueError, match=r"groups of \[5\] parameters"):
        load_checkpoint(tmp_path, model, torch.optim.SGD(model.head.parameters()))

    factored = torch.optim.Adafactor(model.parameters())
    model(torch.ones(1, 5), torch.tensor([0])).backward()
    factored.step()
    with pytest.raises(ValueError, match="cannot follow the classes"):
        save_checkpoint(tmp_path, model, factored)


def test_newer_formats_are_refused(tmp_path):
    head = ShardedClassifier(2, 3)
    dcp.save({"trainops_checkpoint_version": torch.tensor(3)}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="newer trainops"):
        load_checkpoint(tmp_path, head)
    state = head.state_dict()
    state._metadata[""]["version"] = 2
    with pytest.raises(ValueError, match="newer trainops"):
        head.load_state_dict(state)


def through_torch_alone(directory, save):
    torch.manual_seed(save)
    head = ShardedClassifier(4, 7)
    if save == 1:
        dcp.save(head.state_dict(), checkpoint_id=directory)
    elif save == 2:
        dcp.async_save(head.state_dict(), checkpoint_id=directory).result()
    else:
        dcp.load(state := head.state_dict(), checkpoint_id=directory)
        head.load_state_dict(state)
    return head.gather().weight.tolist()


@pytest.mark.parametrize("save", [1, 2], ids=["save", "async_save"])
def test_the_state_dict_reshards_in_torchs_own_calls(ranks, tmp_path, save):
    saved = ranks(2).run(through_torch_alone, tmp_path, save)
    assert ranks(3).run(through_torch_alone, tmp_path, 0)[0] == saved[0]


def plain_files():
    head, linear = ShardedClassifier(4, 8, bias=True), nn.Linear(4, 8)
    torch.save(local_state_dict(head), buffer := io.BytesIO())
    files = [None, None]
    dist.all_gather_object(files, buffer.getvalue())
    states = [torch.load(io.BytesIO(file), weights_only=True) for file in files]
    original = head.weight.clone()

    head.load_state_dict(linear.state_dict())
    assert torch.equal(head.weight, linear.weight[own_classes(8)])
    head.load_state_dict(states[dist.get_rank()])
    assert torch.equal(head.weight, original)
    with pytest.raises(ValueError, match="A state dict has one rank's classes"):
        head.load_state_dict(states[1 - dist.get_rank()])
    head.load_state_dict(head.state_dict(), assign=True)
    assert type(head.weight) is nn.Parameter

    average = copy.deepcopy(head.state_dict())  # as a moving average of the weights does
    average["weight"].mul_(2).add_(head.state_dict()["weight"])
    head.load_state_dict(average)
    torch.testing.assert_close(head.weight, 3 * original)


def test_a_state_dict_loads_whole_or_on_its_own_rank_only(ranks):
    ranks(2).run(plain_files)
