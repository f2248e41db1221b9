import argparse
import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from torch import nn

import trainops
from tests.export.models import small_net
from trainops_export import ExportError, load_weights


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.pt"


@pytest.fixture
def state():
    return small_net().state_dict()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def loaded(*paths, **options):
    model = small_net()
    model.apply(lambda module: getattr(module, "reset_parameters", int)())
    notes = load_weights(model, paths, **options)
    return model.state_dict(), notes


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: under("module.", state),
        lambda state: under("_orig_mod.", state),
        lambda state: {"model": under("_orig_mod.module.", state), "step": torch.tensor(3)},
        lambda state: {key.replace("bn1.", "bn1._orig_mod."): v for key, v in state.items()},
        lambda state: {"state_dict": under("net.", state) | {"loss.weight": torch.ones(5)}},
        lambda state: {
            "state_dict": under("module._orig_mod.", state),
            "args": argparse.Namespace(lr=0.1, folder=Path("runs")),
            "best": np.float64(0.9),
            "history": np.arange(3),
            "optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}},
        },
    ],
)
def test_weights_are_found_under_wrappers_and_nesting(path, state, wrap):
    torch.save(wrap(state), path)
    assert_equal(loaded(path)[0], state)


def test_safetensors_and_the_legacy_format_whatever_their_names(path, state):
    save_file(under("module.", state), path)
    assert_equal(loaded(path)[0], state)
    torch.save(state, path.with_suffix(".ckpt"), _use_new_zipfile_serialization=False)
    assert_equal(loaded(path.with_suffix(".ckpt"))[0], state)


def test_tied_weights_that_safetensors_stores_once(path):
    def tied():
        model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4))
        model[1].weight = model[0].weight
        return model

    source, target = tied(), tied()
    save_model(source, str(path))
    load_weights(target, path)
    assert_equal(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("name", ["state_dict_ema", "model_ema.module", "ema"])
def test_ema_weights_are_taken_only_when_asked_for(path, state, name):
    averaged = small_net().state_dict()
    torch.save({name: averaged | {"n_averaged": torch.tensor(9)}, "state_dict": state}, path)
    plain, notes = loaded(path)
    assert_equal(plain, state)
    assert "under 'state_dict'" in notes[0]
    assert_equal(loaded(path, ema=True)[0], averaged)


def test_a_choice_that_is_not_there_or_not_clear_is_refused(path, state):
    torch.save({"schema": small_net().state_dict(), "teacher": state}, path)
    with pytest.raises(ExportError, match="no whole set of EMA weights"):
        loaded(path, ema=True)
    with pytest.raises(ExportError, match=r"'schema', 'teacher'\. Choose one with --weights-key"):
        loaded(path)
    with pytest.raises(ExportError, match="no such weights under 'pupil'"):
        loaded(path, key="pupil")
    assert_equal(loaded(path, key="teacher")[0], state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda s: {k: v for k, v in s.items() if k != "bn2.running_var"},
            "1 missing .bn2.running_v",
        ),
        (lambda s: s | {"extra.weight": torch.ones(1)}, "1 unexpected .extra.weight"),
        (lambda s: small_net(9).state_dict(), r"head.weight is \[9, 8\], not \[5, 8\]"),
        (lambda s: nn.GRU(2, 2).state_dict(), "13 missing .* and 10 more.; 4 unexpected"),
        (lambda s: [1, 2], "13 missing"),
    ],
)
def test_a_real_mismatch_gets_a_short_message_and_changes_nothing(path, state, change, message):
    torch.save(change(state), path)
    model = small_net()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ExportError, match=message) as refusal:
        load_weights(model, path)
    assert len(str(refusal.value)) < 500
    assert_equal(model.state_dict(), before)


class LeavesATrace:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_arbitrary_unpickling_needs_consent(path, state, tmp_path):
    torch.save({"model": state, "config": LeavesATrace(tmp_path / "ran")}, path)
    with pytest.raises(ExportError, match="--allow-pickle"):
        loaded(path)
    assert not (tmp_path / "ran").exists()
    assert_equal(loaded(path, allow_pickle=True)[0], state)


def test_so_does_the_index_of_a_distributed_checkpoint(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(LeavesATrace(tmp_path / "ran")))
    with pytest.raises(ExportError, match="--allow-pickle"):
        loaded(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[: len(whole) // 2], "cut short"),
        (lambda whole: b"<html>Sign in</html>", "neither a zip file nor a pickle"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_damaged_files(path, state, save, damage, message):
    save(dict(state), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ExportError, match=message):
        loaded(path)


def save_sharded(folder):
    torch.manual_seed(0)
    model = nn.ModuleDict({"net": small_net(6), "head": trainops.ShardedClassifier(6, 7)})
    model["head"].weight.data[:] = torch.tensor(model["head"].classes)[:, None]
    trainops.save_checkpoint(folder, model, torch.optim.Adam(model.parameters()))
    dist.barrier()


@pytest.mark.slow
def test_a_head_sharded_over_two_ranks_loads_whole(ranks, tmp_path):
    ranks(2).run(save_sharded, tmp_path / "run")
    model = nn.ModuleDict({"net": small_net(6), "head": nn.Linear(6, 7, bias=False)})
    load_weights(model, tmp_path / "run")
    assert model["head"].weight[:, 0].tolist() == list(range(7))

    next((tmp_path / "run").rglob("__1_*.distcp")).unlink()
    with pytest.raises(ExportError, match=r"is damaged.*__1_0.distcp"):
        load_weights(model, tmp_path / "run")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_from_a_newer_release_is_refused(tmp_path, state):
    stored = {"model": state, "trainops_checkpoint_version": torch.tensor(3)}
    dcp.save(stored, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(ExportError, match="newer trainops"):
        loaded(tmp_path)


def save_ranks(folder, *states):
    for rank, state in enumerate(states):
        torch.save(state, folder / f"rank{rank}.pt")
    return sorted(folder.glob("rank*.pt"))


def test_ranks_that_agree(tmp_path, state):
    result, notes = loaded(*save_ranks(tmp_path, state, under("module.", state)))
    assert_equal(result, state)
    assert notes == ["The running statistics of all 2 ranks agree."]


def test_ranks_that_differ_are_pooled_to_the_moments_of_all_their_data(tmp_path, state):
    data = [torch.randn(50, 8).double() * rank + 3 * rank for rank in (1, 2, 3)]
    moments = [
        {"bn2.running_mean": x.mean(0), "bn2.running_var": x.var(0, correction=0)} for x in data
    ]
    result, notes = loaded(*save_ranks(tmp_path, *(state | own for own in moments)))
    variance, mean = torch.var_mean(torch.cat(data), 0, correction=0)
    torch.testing.assert_close(result["bn2.running_mean"], mean.float())
    torch.testing.assert_close(result["bn2.running_var"], variance.float())
    assert "differ in bn2. They were pooled by moments" in notes[0]


def test_pooling_hides_neither_a_bad_rank_nor_another_run(tmp_path, state):
    with pytest.raises(ExportError, match=r"bn1 in .*rank1\.pt has a running variance of -0\.1"):
        loaded(*save_ranks(tmp_path, state, state | {"bn1.running_var": torch.full((8,), -0.1)}))
    with pytest.raises(ExportError, match="not ranks of one training step"):
        loaded(*save_ranks(tmp_path, state, small_net().state_dict()))


def test_a_list_of_state_and_optimiser(path, state):
    torch.save([state, {"state": {0: {"momentum_buffer": torch.ones(2)}}}, 7], path)
    assert_equal(loaded(path)[0], state)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.float8_e4m3fn])
def test_quantised_weights_are_not_cast(path, state, dtype):
    torch.save(state | {"head.weight": state["head.weight"].to(dtype)}, path)
    with pytest.raises(ExportError, match=r"head\.weight is .*without their scales"):
        loaded(path)


def mmengine(averaged, raw):
    other = under("module.", raw) | {"steps": torch.tensor(5)}
    return {"meta": {}, "state_dict": averaged, "ema_state_dict": other}


def mmcv(averaged, raw):
    return {"state_dict": averaged | {f"ema_{k.replace('.', '_')}": v for k, v in raw.items()}}


@pytest.mark.parametrize("layout", [mmengine, mmcv])
def test_openmmlab_saves_the_average_as_the_model(path, state, layout):
    averaged = small_net().state_dict()
    torch.save(layout(averaged, state), path)
    assert_equal(loaded(path, ema=True)[0], averaged)
    assert_equal(loaded(path)[0], state)
    assert_equal(loaded(path, key="state_dict")[0], averaged)


def test_extra_entries_are_skipped_by_name_and_listed(path, state):
    torch.save(state | dict.fromkeys(["criterion.weight", "bn1.total_ops"], torch.ones(1)), path)
    with pytest.raises(ExportError, match=r"1 unexpected .bn1\.total_ops.*--skip-keys"):
        loaded(path, skip="criterion")
    result, notes = loaded(path, skip=["criterion", "*total_ops", "head"])
    assert_equal(result, state)  # the model's own head is still loaded
    assert notes == ["Skipped in the checkpoint: criterion.weight, bn1.total_ops."]


def test_sharded_safetensors(tmp_path, state):
    places = {key: f"part{index % 2}.safetensors" for index, key in enumerate(state)}
    for file in set(places.values()):
        save_file({key: state[key] for key in state if places[key] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_equal(loaded(tmp_path)[0], state)
    (tmp_path / "part1.safetensors").unlink()
    with pytest.raises(ExportError, match=r"part1\.safetensors does not exist"):
        loaded(tmp_path)


def save_beside_and_inside(folder):
    torch.manual_seed(0)
    net = small_net()
    head = trainops.ShardedClassifier(5, 7)
    trainops.save_checkpoint(folder / "beside", nn.ModuleDict({"backbone": net, "head": head}))
    net.add_module("classes", head)
    trainops.save_checkpoint(folder / "inside", net)
    dist.barrier()


@pytest.mark.slow
def test_the_backbone_alone_loads_from_a_sharded_checkpoint(ranks, tmp_path):
    ranks(2).run(save_beside_and_inside, tmp_path)
    state = small_net().state_dict()
    assert_equal(loaded(tmp_path / "beside")[0], state)
    assert_equal(loaded(tmp_path / "inside", skip="classes")[0], state)
