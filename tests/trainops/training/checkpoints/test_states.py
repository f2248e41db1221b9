"""A load gives what `load_state_dict` would give."""

import argparse
import collections
import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trainops
from tests.released.models import Counts
from tests.trainops.loss.reference import own_classes
from tests.trainops.storage.test_files import MakesFolder
from trainops import load_checkpoint, save_checkpoint

pytestmark = pytest.mark.slow

TENSORS = [
    torch.tensor(3),
    torch.empty(0, 2),
    torch.arange(12.0).view(3, 4).T,
    torch.arange(8.0)[1::3].bfloat16(),
    torch.ones(1).expand(3),
    torch.tensor([1j]).conj(),
    torch.tensor([True, False]),
    torch.ones(2, requires_grad=True),
    torch.eye(2).to_sparse(),
]
OTHERS = [
    Path("a/b"),
    argparse.Namespace(a=torch.ones(1)),
    np.arange(3),
    np.float32(2),
    {1},
    b"\xff",
]
keys = st.sampled_from([0, 1, "0", "a", "a.b", "", None, (1, 2), 2.5, "state"])
trees = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.sampled_from(TENSORS + OTHERS),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=2).map(tuple)
        | st.lists(inner, max_size=2).map(collections.deque)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=2).map(collections.OrderedDict)
        | st.dictionaries(keys, inner, max_size=2).map(lambda d: collections.defaultdict(list, d))
    ),
    max_leaves=8,
)


class Keeps(torch.optim.SGD):
    """Has state that belongs to no parameter, and more in its state dict than torch's."""

    notes = None

    def state_dict(self):
        return super().state_dict() | {"notes": self.notes}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.notes = state["notes"]


def fresh(kind, state):
    model = nn.Sequential(Counts(state), nn.BatchNorm1d(4))
    return model, kind(model.parameters(), lr=0.1)


def step(model, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := model(torch.linspace(0, 9, 15).sin().view(5, 3)).exp().mean()).backward()
        return loss

    optimizer.step(closure)


KINDS = [
    getattr(torch.optim, name) for name in ["AdamW", "Adafactor", "LBFGS", "ASGD", "Rprop", "NAdam"]
]


@given(trees, trees, trees, st.sampled_from([*KINDS, Keeps, Keeps]), st.integers(0, 2))
def test_odd_states_and_optimisers(saved, before, extra, kind, steps):
    torch.manual_seed(0)
    model, optimizer = fresh(kind, saved)
    for _ in range(steps):
        step(model, optimizer)
    if kind is Keeps:
        optimizer.notes, optimizer.state["shared"] = extra, before
        optimizer.state[model[0].bias][7] = [torch.ones(4), {"a.b": 3}]
    loaded, expected = fresh(kind, before), fresh(kind, before)
    for theirs, ours in zip((model, optimizer), expected, strict=True):
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(folder, model, optimizer, extra=extra)
        assert repr(load_checkpoint(folder, *loaded)) == repr(extra)
    for _ in range(2):
        assert [repr(x.state_dict()) for x in loaded] == [repr(x.state_dict()) for x in expected]
        step(*loaded), step(*expected)


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_modules_with_their_own_loading(tmp_path):
    from torch.ao.quantization import PerChannelMinMaxObserver

    def make(inputs=3):
        return nn.Sequential(Versioned(inputs, 2), PerChannelMinMaxObserver(), nn.LazyLinear(2))

    (saved := make())(torch.randn(5, 3))
    saved[0]._version = 6
    save_checkpoint(tmp_path, torch.compile(saved))
    load_checkpoint(tmp_path, model := make())
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert model[0].loaded_version == 6

    (other := make(4))(torch.randn(6, 4))
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(ValueError, match=r"0.weight was saved with shape \(2, 3\)"):
        load_checkpoint(tmp_path, other)
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [("Adam", "Adamax"), ("Adam", "AdamW"), ("RAdam", "Adam"), ("SGD", "RMSprop")],
)
def test_another_kind_of_optimiser_is_refused(tmp_path, saved, loaded):
    model, optimizer = fresh(getattr(torch.optim, saved), None)
    save_checkpoint(tmp_path, model, optimizer)
    with pytest.raises(ValueError, match=f"another kind of optimiser than {loaded}"):
        load_checkpoint(tmp_path, *fresh(getattr(torch.optim, loaded), None))


def test_sparse_sgd_takes_only_what_it_can_do_of_sgd(tmp_path):
    model, ours = fresh(trainops.SparseSGD, None)
    save_checkpoint(tmp_path, model, torch.optim.SGD(model.parameters(), 0.5, 0.9))
    load_checkpoint(tmp_path, model, ours)
    assert ours.param_groups[0]["momentum"] == 0.9
    save_checkpoint(tmp_path, model, torch.optim.SGD(model.parameters(), 0.5, 0.9, nesterov=True))
    with pytest.raises(ValueError, match="nesterov"):
        load_checkpoint(tmp_path, model, ours)


def test_no_code_runs_unless_asked(tmp_path):
    folder, witness = tmp_path / "saved", tmp_path / "ran"
    for model, extra in (Counts(MakesFolder(witness)), None), (Counts(None), MakesFolder(witness)):
        save_checkpoint(folder, model, extra=extra)
        with pytest.raises(pickle.UnpicklingError, match=r"mkdir.*weights_only=False"):
            load_checkpoint(folder, model)
    index = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(pickle.dumps(MakesFolder(witness)))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        load_checkpoint(folder, model)
    assert not witness.exists()
    (folder / ".metadata").write_bytes(index)
    load_checkpoint(folder, model, weights_only=False)
    assert witness.exists()


def nested_rows(folder, save):
    head, whole = trainops.ShardedClassifier(2, 7), torch.arange(14.0).view(7, 2)
    optimizer, rows = torch.optim.SGD(head.parameters()), whole[own_classes(7)]
    expected = {"history": [rows, {"sums": rows.sum(1)}], "step": torch.tensor([3.0])}
    if save:
        optimizer.state[head.weight] = expected
        save_checkpoint(folder, head, optimizer)
    else:
        load_checkpoint(folder, head, optimizer)
        torch.testing.assert_close(optimizer.state[head.weight], expected, rtol=0, atol=0)


def test_a_heads_state_in_lists_follows_the_classes(ranks, tmp_path):
    ranks(2).run(nested_rows, tmp_path, True)
    ranks(3).run(nested_rows, tmp_path, False)


def differences(folder):
    rank, table = dist.get_rank(), nn.Embedding(10000, 16)
    table.weight.data.view(torch.int32)[5001, 7] += rank  # by the last bit
    with pytest.raises(ValueError, match=r"differ in \['model.weight'\]"):
        save_checkpoint(folder, table)
    for state in {"seen": rank}, [0] * (1 + rank), argparse.Namespace(a=torch.tensor(rank)):
        with pytest.raises(ValueError, match=r"differ in \['model._extra_state"):
            save_checkpoint(folder, Counts(state))
    torch.manual_seed(0)
    names = {"cat", "dog", *map(str, range(50)[:: 1 - 2 * rank])}  # equal, in another order
    model = DistributedDataParallel(nn.Sequential(Counts(names), nn.BatchNorm1d(4)))
    model(torch.randn(5, 3) + rank)
    own = {"generator": torch.manual_seed(rank).get_state(), "loss": 0.5 + rank}
    save_checkpoint(folder, model, extra=own)
    torch.testing.assert_close(load_checkpoint(folder, model), own)


def test_what_is_stored_once_must_be_equal_and_each_rank_keeps_its_extra(ranks, tmp_path):
    ranks(2).run(differences, tmp_path)
    assert load_checkpoint(tmp_path, fresh(torch.optim.SGD, None)[0])["loss"] == 0.5


def two_heads(folder):
    own, _ = dist.new_subgroups(2)
    head = trainops.ShardedClassifier(2, 4, process_group=own)
    save_checkpoint(folder, head)
    head.weight.data[0, 0] += dist.get_rank() == 3
    with pytest.raises(ValueError, match=r"differ in \['model.weight'\]"):
        save_checkpoint(folder, head)


def test_groups_whose_heads_differ_are_refused(ranks, tmp_path):
    ranks(4).run(two_heads, tmp_path)


@pytest.mark.gpu
def test_tensors_come_back_on_their_kind_of_device(tmp_path):
    state = {"on_gpu": torch.ones(2).cuda(), "on_cpu": torch.ones(2)}
    save_checkpoint(tmp_path, Counts(state).cuda(), extra=state)
    extra = load_checkpoint(tmp_path, model := Counts(None).cuda())
    torch.testing.assert_close([extra, model.counts], [state, state])
