"""Holds SyncBN, the sharded head and a captured step against float64, and times the exchanges."""

import argparse
import os
import sys

import torch
import torch.distributed as dist

from ..batchnorm.paths._exchange import describe_way
from ..runtime._groups import GroupHandle
from ..runtime._subgroups import GroupSize, check_size
from . import _timing
from ._accuracy import check_all
from ._job import Job, join

_COMMAND = "torchrun --nproc-per-node gpu -m trainops.check"


def main() -> int:
    parser = argparse.ArgumentParser(_COMMAND, description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use gloo, even if there are GPUs")
    parser.add_argument("--group-size", type=group_size, help="a number of ranks, node or world")
    parser.add_argument("--batch", type=int, default=16, help="images a rank in the timed step")
    options = parser.parse_args()
    if options.batch < 2:
        parser.error(f"--batch must be 2 or more, not {options.batch}.")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun, as you start your training.")

    job = join(options.cpu, options.group_size)
    passed = _report_accuracy(job)
    _report_ways(job)
    if passed:
        _report_cost(job, options.batch)
    dist.destroy_process_group()
    return 0 if passed else 1


def group_size(text: str) -> GroupSize:
    size = int(text) if text.isdecimal() else text
    check_size(size)  # type: ignore[arg-type]
    return size  # type: ignore[return-value]


def _report_accuracy(job: Job) -> bool:
    place = "the CPU" if job.device.type == "cpu" else torch.cuda.get_device_name(job.device)
    _say(f"torch {torch.__version__}, {dist.get_backend()}")
    _say(f"Ranks: {dist.get_world_size()} on {place}")
    _say(f"Groups that share statistics: {len(job.groups())}\n")
    _say(f"{'Against float64':<42}{'error':>9}{'limit':>9}")
    passed = True
    for finding in check_all(job):
        verdict = "ok" if finding.passed else "FAILED"
        _say(f"{finding.name:<42}{finding.error:>9.1e}{finding.limit:>9.0e}  {verdict}")
        passed &= finding.passed
    if not passed:
        _say("\nDo not train on these ranks. `trainops doctor` checks each machine's set-up.")
    return passed


def _report_ways(job: Job) -> None:
    """Each group has decided for itself."""
    group, ways = GroupHandle(None, job.group_size).resolve(), [""] * dist.get_world_size()
    dist.all_gather_object(ways, "" if group is None else describe_way(group.group_name))
    for ranks in job.groups():
        if ways[ranks[0]]:
            _say(f"\nRanks {ranks[0]} to {ranks[-1]}: {ways[ranks[0]]}")


def _report_cost(job: Job, batch: int) -> None:
    if max(map(len, job.groups())) == 1:
        _say("\nNo rank exchanges statistics with another, so there is nothing to time.")
        return
    bare = _timing.of_bare_layers(job)
    _say(f"\nOne exchange of {bare.step}: {bare.extra_seconds / bare.exchanges * 1e6:.1f} us")
    real = _timing.of_a_resnet(job, batch)
    _say(
        f"{real.step} a rank: {real.seconds * 1e3:.2f} ms a step, "
        f"{real.seconds_unsynchronised * 1e3:.2f} ms unsynchronised\n"
        f"Its {real.exchanges} exchanges take {real.extra_seconds / real.seconds:.0%} of the step"
    )
    if job.shares_gpu:
        _say("Ranks share a GPU, so these times say nothing about a real job.")


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


if __name__ == "__main__":
    sys.exit(main())
