from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import trainops
from tests.trainops.loss.reference import own_classes
from trainops import ShardedClassifier, SparseSGD, load_checkpoint, load_classes, save_checkpoint

from .test_checkpoint import train
from .test_sharded_steps import Model

pytestmark = [pytest.mark.filterwarnings("ignore:torch.distributed is disabled"), pytest.mark.slow]


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    """A checkpoint of 7 classes from two ranks, and its content as torch reads it."""
    folder = tmp_path_factory.mktemp("saved")
    ranks(2).run(train, "cpu", range(2), save=folder / "checkpoint")
    dcp_to_torch_save(folder / "checkpoint", folder / "whole.pt")
    return folder / "checkpoint", folder / "whole.pt"


def test_only_the_backbone(saved):
    backbone = Model().double().backbone
    load_checkpoint(saved[0], backbone, part="backbone")
    whole = torch.load(saved[1])["model"]
    assert all(torch.equal(v, whole[f"backbone.{k}"]) for k, v in backbone.state_dict().items())
    with pytest.raises(ValueError, match=r"no part 'trunk'.*\['backbone', 'head'\]"):
        load_checkpoint(saved[0], backbone, part="trunk")
    with pytest.raises(ValueError, match="Load a part without it"):
        load_checkpoint(saved[0], backbone, torch.optim.SGD(backbone.parameters()), part="backbone")


def into_other_classes(checkpoint, file, device):
    whole = torch.load(file, map_location=device)
    more, fewer = [6, -1, 0, 3, 3, -1, 1, 2, 5], [4, 2]
    for ids, class_map in (more, more), (fewer, {"head": {1: 2, 0: 4}}):
        model = Model(len(ids), bias=True).to(device, torch.float64)
        fresh, ids = model.head.gather(), torch.tensor(ids, device=device)
        optimizers = [
            torch.optim.SGD(model.backbone.parameters()),
            torch.optim.Adam(model.head.parameters()),
        ]
        load_checkpoint(checkpoint, model, optimizers, class_map=class_map, weights_only=True)
        assert torch.equal(model.backbone[0].weight, whole["model"]["backbone.0.weight"])
        for j, (name, own) in enumerate(model.head.named_parameters()):
            weight, state = whole["model"][f"head.{name}"][ids], optimizers[1].state[own]
            weight[ids < 0] = fresh.get_parameter(name)[ids < 0]
            average = whole["optimizers"]["1"]["state"][str(j)]["exp_avg"][ids]
            average[ids < 0] = 0
            assert torch.equal(own, weight[own_classes(len(ids))]) and state["step"] == 2
            assert torch.equal(state["exp_avg"], average[own_classes(len(ids))])


def test_more_or_fewer_classes(saved, ranks_on_device, device):
    into_other_classes(*saved, device)
    ranks_on_device(3).run(into_other_classes, *saved, device)


@pytest.mark.parametrize(
    ("class_map", "message"),
    [
        (None, "pass a class_map"),
        ([0, 7], "names class 7"),
        ([0], "each of the 2 classes"),
        ({5: 0}, "new id: old id"),
        ({"0": 1}, "integer class ids"),
        ([0.0, 1.0], "integer class ids"),
    ],
)
def test_a_wrong_map_changes_nothing(saved, class_map, message):
    model = Model(2, bias=True)
    before = nn.utils.parameters_to_vector(model.parameters())
    with pytest.raises((ValueError, TypeError), match=message):
        load_checkpoint(saved[0], model, class_map=class_map)
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), before)


def from_other_code(folder):
    weight = torch.arange(75.0).view(25, 3)
    for source in weight, *folder.iterdir(), sorted((folder / "old").glob("*weight.pt")):
        load_classes(head := ShardedClassifier(3, 25), source)
        assert torch.equal(head.gather().weight, weight)
    linear, head = nn.Linear(3, 25), ShardedClassifier(3, 3, bias=True)
    fresh = head.gather()
    load_classes(head, linear, [24, -1, 0])
    for name, got in head.gather().named_parameters():
        old, new = linear.get_parameter(name), fresh.get_parameter(name)
        assert torch.equal(got, torch.stack([old[24], new[1], old[0]]))


def test_from_a_linear_layer_and_from_insightface(ranks, tmp_path):
    for name in "old", "state", "all":
        (tmp_path / name).mkdir()
    for rank, rows in enumerate(torch.arange(75.0).view(25, 3).tensor_split(11)):
        state, old = {"weight": rows.clone()}, tmp_path / "old" / f"rank_{rank}_softmax_weight"
        torch.save(rows.clone(), f"{old}.pt", _use_new_zipfile_serialization=False)
        torch.save(0 * rows, f"{old}_mom.pt")
        torch.save(state, tmp_path / "state" / f"softmax_fc_gpu_{rank}.pt")
        checkpoint = {"epoch": 1, "state_dict_softmax_fc": state}
        torch.save(checkpoint, tmp_path / "all" / f"checkpoint_gpu_{rank}.pt")
    ranks(2).run(from_other_code, tmp_path)

    head = ShardedClassifier(3, 25)
    (tmp_path / "state" / "softmax_fc_gpu_4.pt").unlink()
    (tmp_path / "all" / "checkpoint_gpu_10.pt").unlink()
    (tmp_path / "old" / "rank_1_softmax_weight.pt").write_bytes(b"")
    for source, message in [
        (tmp_path / "state", "one file for each rank"),
        (tmp_path / "all", "has 23 classes"),
        (tmp_path / "old", "cut short"),
        (torch.ones(3, 25), "Transpose"),
        (nn.Linear(3, 25), "has a bias"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_classes(head, source)


def test_the_released_checkpoint_opens_with_weights_only():
    folder = Path(__file__).parents[2] / "released" / "v1" / "checkpoint"
    backbone = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    model = nn.ModuleDict({"backbone": backbone, "head": ShardedClassifier(4, 7, bias=True)})
    optimizer = torch.optim.SGD(model.parameters())
    assert load_checkpoint(folder, model, optimizer, weights_only=True)["epoch"] == 3


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_the_state_of_another_kind_of_optimiser(tmp_path, kind):
    head = ShardedClassifier(2, 3)
    theirs, ours = kind(head.parameters()), SparseSGD(head.parameters(), 0.1)
    head(torch.ones(1, 2), torch.tensor([0])).backward()
    theirs.step()
    save_checkpoint(tmp_path, head, theirs)
    with pytest.raises(ValueError, match="another kind of optimiser than SparseSGD"):
        load_checkpoint(tmp_path, head, ours)
    with pytest.raises(ValueError, match="another kind of optimiser than SparseSGD"):
        ours.load_state_dict(theirs.state_dict())


def undeclared_shards(folder):
    model, rows = Model(), torch.arange(16.0).view(8, 2)[own_classes(8)]
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="ShardedClassifier that is not in the model"):
        save_checkpoint(folder, model.backbone, optimizer)
    for extra in {"centres": rows}, model.state_dict():
        with pytest.raises(ValueError, match=r"differ in \['extra"):
            save_checkpoint(folder, model, extra=extra)
    model.norm = nn.BatchNorm1d(2)
    model.norm(rows)  # whose statistics may differ
    model.table = nn.Embedding.from_pretrained(rows)
    model.table.register_buffer("counts", rows[:, 0].long())
    with pytest.raises(ValueError, match=r"\['model.table.weight', 'model.table.counts'\]"):
        save_checkpoint(folder, model)
    trainops.mark_sharded(model.table, 8, ["weight", "counts"])
    save_checkpoint(folder, model, extra={"loss": torch.tensor(float(dist.get_rank()))})


def test_a_sharded_tensor_of_the_users_is_saved_whole_or_refused(ranks, tmp_path):
    ranks(2).run(undeclared_shards, tmp_path)
    state = {"model.table.weight": torch.zeros(8, 2), "model.table.counts": torch.zeros(8).long()}
    dcp.load(state, checkpoint_id=tmp_path)
    assert state["model.table.weight"].flatten().tolist() == list(range(16))
    assert state["model.table.counts"].tolist() == list(range(0, 16, 2))
