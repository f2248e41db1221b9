"""What the GPU benchmarks share: the process group, the clocks and the copy rate."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], object]


def nccl_group() -> dist.ProcessGroup:
    """torchrun's ranks, or else a group of one. Passing it explicitly issues every collective."""
    if not dist.is_initialized():
        if not torch.cuda.is_available():
            raise SystemExit("This benchmark needs a CUDA GPU.")
        os.environ["TRAINOPS_REQUIRE_CUDA"] = "1"
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        store: dist.Store = dist.HashStore()
        rank, size = 0, 1
        if "RANK" in os.environ:
            store, rank, size = next(dist.rendezvous("env://"))
        # Benchmarks that follow each other under one torchrun share its store.
        store = dist.PrefixStore(os.environ.get("TRAINOPS_BENCHMARK", "benchmark"), store)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device)
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def wall_times(steps: Mapping[str, Step], rounds: int = 7, repeats: int = 5) -> dict[str, float]:
    """Median seconds for each step. The steps take turns, so that drift hits them all alike."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    for step in steps.values():
        for _ in range(3):
            step()
    for _ in range(rounds):
        for name, step in steps.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            synchronize()
            samples[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(times) for name, times in samples.items()}


def steady_times(steps: Mapping[str, Step], rounds: int = 3, repeats: int = 10) -> dict[str, float]:
    """Median seconds from the end of one training step on the GPU to that of the next.

    A loop does not wait for the GPU, so each turn begins with a step that fills its queue.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        for _ in range(3):
            step()
    for _ in range(rounds):
        for name, step in steps.items():
            samples[name].append(_time_after(step, step, repeats))
    return {name: statistics.median(times) for name, times in samples.items()}


def _time_after(lead: Step, step: Step, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in "se")
    lead()
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return 1e-3 * start.elapsed_time(end) / repeats


def replayed(step: Step, repeats: int = 1) -> Step:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(repeats):
            step()
    return graph.replay


def gpu_times(step: Step, repeats: int = 10) -> dict[str, tuple[float, float]]:
    """(seconds, launches) a step for each kernel and copy on the GPU, by name.

    The profiler slows every later launch in its process, so take wall times first.
    """
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    return {
        event.key: (event.device_time_total * 1e-6 / repeats, event.count / repeats)
        for event in profiler.key_averages()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    }


def gpu_time(step: Step) -> float:
    """Seconds for which a step keeps the GPU busy."""
    return sum(seconds for seconds, _ in gpu_times(step).values())


def paced_gpu_time(step: Step, rounds: int = 7, repeats: int = 2) -> float:
    """Seconds from a step's first kernel to its last, with its launches queued behind a long wait.

    Kernels of a captured step overlap, so their sum would be too much.
    """
    wait = functools.partial(torch.cuda._sleep, 10**8)
    return statistics.median(_time_after(wait, step, repeats) for _ in range(rounds))


def extra_bytes(step: Step) -> int:
    """The most memory that a step holds beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


@functools.cache
def copy_rate() -> float:
    """Bytes read plus bytes written in a second by a 2 GiB copy: the basis of every floor."""
    source = torch.randn(1 << 29, device="cuda")
    target = torch.empty_like(source)
    copy = functools.partial(target.copy_, source)
    rate = 2 * source.nbytes / wall_times({"copy": copy}, 5, 10)["copy"]
    del source, target, copy
    torch.cuda.empty_cache()  # for the other jobs
    return rate
