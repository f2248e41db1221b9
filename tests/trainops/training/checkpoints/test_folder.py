"""A folder holds one whole checkpoint at every moment, and damage is never a first run."""

import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trainops
from trainops import DamagedCheckpointError, load_checkpoint, save_checkpoint

pytestmark = pytest.mark.slow


def save(folder, number):
    model = nn.Linear(64, 64)
    for parameter in model.parameters():
        nn.init.constant_(parameter, number)
    save_checkpoint(folder, model, extra=number)


def load(folder):
    """The number of a save, all of which has come back."""
    number = load_checkpoint(folder, model := nn.Linear(64, 64))
    assert all((parameter == number).all() for parameter in model.parameters())
    return number


def in_a_fork(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def before_each_file_operation(folder, action):
    """For the rest of this process."""
    counter, events = itertools.count(), ("open", "os.", "shutil.")

    def hook(event, arguments):
        is_inside = any(str(folder) in str(each) for each in arguments)
        if event.startswith(events) and (is_inside or event in ("os.remove", "os.rmdir")):
            action(next(counter))

    sys.addaudithook(hook)


def killed_at(point, folder):
    before_each_file_operation(
        folder, lambda n: n == point and os.kill(os.getpid(), signal.SIGKILL)
    )
    save(folder, 2)


def kill_at_each_point(root, has_earlier):
    save(root / "warm", 0)  # imports what the forks need
    outcomes = []
    for point in itertools.count():
        folder = root / str(point)
        if has_earlier:
            save(folder, 1)
        (process := in_a_fork(killed_at, point, folder)).join()
        try:
            outcomes.append(load(folder))
        except FileNotFoundError:
            outcomes.append(0)
        save(folder, 3)
        assert load(folder) == 3 and len(os.listdir(folder)) == 2
        if process.exitcode == 0:
            return outcomes


@pytest.mark.parametrize("has_earlier", [False, True])
def test_a_kill_at_any_point_leaves_the_earlier_or_the_new(ranks, tmp_path, has_earlier):
    (outcomes,) = ranks(1).run(kill_at_each_point, tmp_path, has_earlier)
    assert outcomes == sorted(outcomes) and set(outcomes) == {int(has_earlier), 2}


def interrupted_at(point, folder, reads, outcome):
    """By another process's whole save."""
    parent = os.getpid()

    def interrupt(n):
        if n == point and os.getpid() == parent:
            in_a_fork(save, folder, 3).join()
            outcome.value = -1

    before_each_file_operation(folder, interrupt)
    if reads:
        assert load(folder) in (1, 3)
        return
    try:
        save(folder, 2)
    except RuntimeError as error:
        assert "another process saved" in str(error) and load(folder) == 3


def interrupt_at_each_point(root, reads):
    for point in itertools.count():
        save(folder := root / str(point), 1)
        outcome = multiprocessing.get_context("fork").Value("i", 0)
        (process := in_a_fork(interrupted_at, point, folder, reads, outcome)).join()
        assert process.exitcode == 0 and load(folder) in (2 - reads, 3)
        if not outcome.value:
            return point


@pytest.mark.parametrize("reads", [False, True], ids=["writer", "reader"])
def test_another_writer_at_any_point(ranks, tmp_path, reads):
    assert ranks(1).run(interrupt_at_each_point, tmp_path, reads)[0] >= 3


def keep_saving(folder, number):
    for _ in range(25):
        with contextlib.suppress(RuntimeError):  # that it was overtaken
            save(folder, number)


def read_beside_two_writers(folder):
    save(folder, 1)
    writers = [in_a_fork(keep_saving, folder, number) for number in (2, 3)]
    while any(writer.is_alive() for writer in writers):
        load(folder)
    return [writer.exitcode for writer in writers], load(folder)


def test_a_reader_beside_two_writers(ranks, tmp_path):
    ((codes, last),) = ranks(1).run(read_beside_two_writers, tmp_path)
    assert codes == [0, 0] and last in (2, 3)


def elsewhere(root):
    head, rank = trainops.ShardedClassifier(4, 8), dist.get_rank()
    save_checkpoint(root / "0", head, extra=1)
    with pytest.raises(RuntimeError, match="rank 1 does not see the folder"):
        save_checkpoint(root / str(rank), head, extra=2)
    with pytest.raises(RuntimeError, match="find different checkpoints"):
        load_checkpoint(root / str(rank), head)
    assert load_checkpoint(root / "0", head) == 1 and os.listdir(root) == ["0"]
    dist.barrier()
    if rank == 0:
        (file,) = root.glob("0/*/__1_0.distcp")
        file.write_bytes(bytes(file.stat().st_size))
    dist.barrier()
    with pytest.raises(DamagedCheckpointError):  # also on the rank whose own part is whole
        load_checkpoint(root / "0", head)


def test_a_rank_with_another_folder_or_a_damaged_part(ranks, tmp_path):
    ranks(2).run(elsewhere, tmp_path)


def test_a_write_that_does_not_read_back_leaves_the_earlier(tmp_path, monkeypatch):
    save(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", lambda file: os.pwrite(file, bytes(512), 8192))  # a bad disk
    with pytest.raises(DamagedCheckpointError):
        save(tmp_path, 2)
    assert load(tmp_path) == 1 and len(os.listdir(tmp_path)) == 2


def test_any_damage_is_told_or_harmless_and_changes_nothing(tmp_path):
    save(whole := tmp_path / "whole", 1)
    draw, told = random.Random(0), 0
    for i in range(90):
        folder = shutil.copytree(whole, tmp_path / str(i))
        file = [folder / ".metadata", *folder.glob("*/*")][i % 2]
        content = bytearray(file.read_bytes())
        at = draw.randrange(len(content))
        if i % 3 == 0:
            content[at] ^= 1 << draw.randrange(8)
        else:
            content[at : at + 4096] = bytes(len(content[at : at + 4096])) if i % 3 == 1 else b""
        file.unlink() if i < 2 else file.write_bytes(content)
        before = (model := nn.Linear(64, 64)).weight.clone()
        try:
            assert load_checkpoint(folder, model) == 1 and (model.weight == 1).all()
        except DamagedCheckpointError as error:
            assert "is damaged" in str(error) and torch.equal(model.weight, before)
            told += 1
    assert told > 80


def test_damage_to_a_released_checkpoint(tmp_path):
    released = Path(__file__).parents[3] / "released/v1/checkpoint"
    head = trainops.ShardedClassifier(4, 7, bias=True)
    load_checkpoint(released, head, part="head")
    (file,) = shutil.copytree(released, tmp_path / "copy").glob("*/__1_0.distcp")
    last_row = head.weight[-1].detach().numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(last_row, bytes(16)))
    with pytest.raises(DamagedCheckpointError, match=r"head\.weight"):
        load_checkpoint(tmp_path / "copy", head, part="head")


def test_a_folder_as_people_type_it(tmp_path, monkeypatch):
    home, here = tmp_path / "a home", tmp_path / "here"
    here.mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setenv("HOME", str(home))
    typed = "~/run", Path("~/run"), "$HOME/run/", "${HOME}/run", (home / "run").as_uri()
    for number, folder in enumerate(typed):
        save(folder, number)
        assert load(folder) == load(home / "run") == number
    refused = "s3://bucket/run", Path("gs://bucket"), r"C:\runs", "$UNSET/run", " /run", "'run'", ""
    for folder, call in itertools.product(refused, [load, lambda folder: save(folder, 0)]):
        with pytest.raises(ValueError, match="is not a folder on this machine"):
            call(folder)
    assert not os.listdir(here)

    save("./~/old", 1)  # where the release put it
    (here / "file").touch()
    (here / "link").symlink_to("unmounted")
    for folder, says in ("~/old", "Move that folder"), ("file", "a file"), ("link/run", "broken"):
        with pytest.raises(ValueError, match=says):
            load(folder)
