"""A rank's rows cannot be written where they would pass for the whole."""

import copy
import io
import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import trainops
from tests.trainops.training.test_sharded_steps import Model
from trainops.runtime import _hosts

pytestmark = pytest.mark.slow


def trained(steps=1, seed=0):
    torch.manual_seed(seed)
    model = Model(8, bias=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    """All ranks have the same batch, so the backbone needs no DDP."""
    optimizer.zero_grad()
    x = torch.linspace(0, 50, 30).sin().view(6, 5)
    model(x, torch.arange(6)).backward()
    optimizer.step()


def refusals():
    model, optimizer = trained()
    state, marked = model.state_dict(), trainops.mark_sharded(nn.BatchNorm1d(4), 8, "running_mean")
    for rows in (
        state,
        model,
        copy.deepcopy(model),
        copy.deepcopy(state),
        {key: value.cpu().half() for key, value in state.items()},
        {key: 0.9 * value + 0.1 * value for key, value in state.items()},
        model.state_dict(keep_vars=True),
        dict(model.named_parameters()),
        optimizer,
        optimizer.state_dict(),
        marked.state_dict(),
        copy.deepcopy(marked).double(),
    ):
        for save in pickle.dumps, lambda rows: torch.save(rows, io.BytesIO()):
            with pytest.raises(RuntimeError, match=r"in no file.*local_state_dict"):
                save(rows)
    with pytest.raises(RuntimeError, match="whole_state_dict"):
        safetensors.torch.save(state)
    if dist.get_rank() == 0:
        with (
            mock.patch.object(_hosts, "_ARRIVAL_SECONDS", 0.05),
            pytest.raises(RuntimeError, match="Call it on every rank"),
        ):
            trainops.whole_state_dict(model)
    dist.barrier()


def test_saving_them_is_an_error(ranks):
    ranks(2).run(refusals)


def moments(model, optimizer):
    whole = trainops.whole_state_dict(optimizer)["state"]
    return model.head.gather().weight.tolist(), [whole[j]["exp_avg"].tolist() for j in (4, 5)]


def save(way, folder):
    model, optimizer = trained(2)
    if way == "dcp":
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    elif way == "local":
        states = [trainops.local_state_dict(each) for each in (model, optimizer)]
        torch.save(states, folder / f"{dist.get_rank()}.pt")
    else:
        states = [trainops.whole_state_dict(each) for each in (model, optimizer)]
        if dist.get_rank() == 0:
            torch.save(states, folder / "0.pt")
    rows = [None] * 2
    dist.all_gather_object(rows, optimizer.state[model.head.weight]["exp_avg"].tolist())
    assert moments(model, optimizer)[1][0] == rows[0] + rows[1]
    step(model, optimizer)
    return moments(model, optimizer)


def resume(way, folder, steps_before):
    model, optimizer = trained(steps_before, seed=1)
    if way == "dcp":
        model.zero_grad()
        states = get_state_dict(model, optimizer)
        dcp.load(dict(enumerate(states)), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=states[0], optim_state_dict=states[1])
    else:
        states = torch.load(folder / f"{dist.get_rank() * (way == 'local')}.pt")
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
    step(model, optimizer)
    return moments(model, optimizer)


@pytest.mark.parametrize(("way", "size"), [("local", 2), ("whole", 2), ("whole", 3), ("dcp", 3)])
def test_each_class_resumes_with_its_own_state(ranks, tmp_path, way, size):
    expected = ranks(2).run(save, way, tmp_path)[0]
    for steps_before in 0, 1:
        resumed = ranks(size).run(resume, way, tmp_path, steps_before)[0]
        torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-6)


def loads_the_others(folder):
    weights, state = torch.load(folder / f"{1 - dist.get_rank()}.pt")
    model, optimizer = trained()
    for owner, saved in (model, weights), (optimizer, state):
        with pytest.raises(ValueError, match="but this rank needs"):
            owner.load_state_dict(saved)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(state)  # before its first step, trainops cannot know of it
    before = model.head.weight.clone()
    with pytest.raises(ValueError, match="but this rank needs"):
        step(model, optimizer)
    assert torch.equal(model.head.weight, before)


def test_another_ranks_file_is_refused(ranks, tmp_path):
    ranks(2).run(save, "local", tmp_path)
    ranks(2).run(loads_the_others, tmp_path)


def through_safetensors(file, save):
    torch.manual_seed(save)
    model = Model(bias=True)
    if save:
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
