import os
import re
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from trainops.check import _accuracy
from trainops.check.__main__ import main
from trainops.check._job import Job

pytestmark = pytest.mark.slow


def test_the_command(device):
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *launcher.split(), "-m", "trainops.check", "--batch", "2"]
    result = subprocess.run(
        command + ["--cpu"] * (device == "cpu"),
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("  ok\n") == 6
    assert (", 0 of them replayed" in result.stdout) == (device == "cpu")
    assert re.search(r"One exchange of 256 channels: -?[\d.]+ us", result.stdout)
    assert re.search(r"Its 106 exchanges take -?\d+% of the step", result.stdout)


def _failures(group_size=None):
    job = Job(torch.device("cpu"), False, group_size)
    return job.groups(), [each.name for each in _accuracy.check_all(job) if not each.passed]


def test_subgroups(ranks):
    assert ranks(4).run(_failures, 2) == [([[0, 1], [2, 3]], [])] * 4


def _with_a_bad_link(factor):
    all_reduce = dist.all_reduce

    def spoil(tensor, *args, **kwargs):
        all_reduce(tensor, *args, **kwargs)
        if dist.get_rank() == 1 and tensor.dtype == torch.float64:
            tensor[1] *= factor

    with patch.object(dist, "all_reduce", spoil):
        return _failures()[1]


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_one_wrong_number_on_one_rank_fails_on_all(ranks, factor):
    first, second = ranks(2).run(_with_a_bad_link, factor)
    assert first == second and "SyncBN in float32" in first


def test_without_torchrun(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["check"])
    with pytest.raises(SystemExit):
        main()
    assert "start it with torchrun" in capsys.readouterr().err
