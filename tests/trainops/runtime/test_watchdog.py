import os
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.ranks import RankError, Ranks
from trainops.runtime import _torch_private as private
from trainops.runtime._watchdog import watch


def _wait(handling, group=None):
    """Claims to have waited a minute. Returns whether the group was aborted."""
    group, aborted = group or dist.new_group(timeout=timedelta(seconds=30)), threading.Event()
    private.before_group_ends(lambda _: aborted.set(), ["abort"])
    with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING=handling):
        watch([group], torch.device("cpu"), lambda: 60, lambda: "nothing")
    return aborted.wait(1.5)


def _shorten_the_timeout():
    dist.group.WORLD.set_timeout(timedelta(seconds=30))
    time.sleep(20)


def _within_the_timeout():
    return _wait("3", dist.group.WORLD)


@pytest.mark.slow
def test_acts_as_torch_is_told_to_and_follows_a_new_timeout():
    pool = Ranks(1)
    try:
        assert pool.run(_wait, "0") == pool.run(_within_the_timeout) == [False]
        assert pool.run(_wait, "2") == [True]
        with pytest.raises(RankError, match="died"):
            pool.run(_shorten_the_timeout)
    finally:
        pool.close()
