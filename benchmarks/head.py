"""ShardedClassifier beside its peers.

Under torchrun, the ranks divide the given rows, and each holds the given number of classes.
"""

import math
import time
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Step, extra_bytes, gpu_time, nccl_group, wall_times
from benchmarks.peers import Loss, linear_losses
from benchmarks.table import Table
from trainops import ArcFace, ShardedClassifier, SparseSGD
from trainops.head.epilogue import _choice

FACES = (1024, 512, 1_000_000)
WORDS = (8192, 2048, 131_072)
MIB = 2**20
WORKSPACE = 256 * MIB
MARGIN = ArcFace()
SGD: dict[str, Any] = {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
SAMPLE_RATE = 0.1
# How often to time the peers that take far longer. Liger can take seconds.
_FAR_BEHIND = {"eager": 10, "torch, chunked": 3, "Cut CE": 10, "Liger": 1}
PATHS = {"epilogue": True, "separate loss": False}
BOUNDED = ", 256 MiB"


class Problem:
    """A head and a batch. fp32 weights run under bf16 autocast."""

    def __init__(self, shape: tuple[int, int, int], dtype: torch.dtype, **options: Any) -> None:
        rows, in_features, classes = shape
        group = nccl_group()
        torch.manual_seed(0)
        total = classes * group.size()
        self.head = ShardedClassifier(
            in_features, total, process_group=group, device="cuda", dtype=dtype, **options
        )
        self.features = torch.randn(rows, in_features, device="cuda", dtype=dtype).requires_grad_()
        self.target = torch.randint(total, (rows,), device="cuda")
        self.local_target = self.target % classes
        self.own_features = (
            self.features.detach().chunk(group.size())[group.rank()].requires_grad_()
        )
        self.own_target = self.target.chunk(group.size())[group.rank()]
        self.autocast = torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32)

    def loss(self, workspace: int | None) -> Tensor:
        self.head.max_workspace_bytes = workspace
        with self.autocast:
            return self.head(self.own_features, self.own_target)

    def ours(self, workspace: int | None = None) -> Step:
        inputs = self.own_features, self.head.weight
        return lambda: torch.autograd.grad(self.loss(workspace), inputs)

    def peer(self, loss: Loss) -> Step:
        def step() -> object:
            with self.autocast:
                value = loss(self.features, self.head.weight, self.local_target)
            return torch.autograd.grad(value, (self.features, self.head.weight))

        return step

    def floor(self) -> Step:
        features, weight = self.features.detach().bfloat16(), self.head.weight.detach().bfloat16()

        def products() -> object:
            logits = features @ weight.T
            return logits @ weight, logits.T @ features

        return products

    def training(self, workspace: int | None = None) -> Step:
        optimizer: torch.optim.Optimizer
        if self.head.sparse_grad:
            optimizer = SparseSGD(self.head.parameters(), **SGD)
        else:
            # Fused, it never holds a fourth copy of the weights.
            optimizer = torch.optim.SGD(self.head.parameters(), **SGD, fused=True)

        def step() -> None:
            self.loss(workspace).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    def plain_sampled_training(self, loss: Loss) -> Step:
        """Partial FC in plain torch: the sampled rows and their momentum go out and come back."""
        weight, target = self.head.weight.detach(), self.local_target
        momentum = torch.zeros_like(weight)

        def step() -> None:
            priority = torch.rand(len(weight), device="cuda").index_fill_(0, target, 2)
            drawn = priority.topk(int(SAMPLE_RATE * len(weight)), sorted=False)[1].sort()[0]
            rows, velocity = weight[drawn].requires_grad_(), momentum[drawn]
            optimizer = torch.optim.SGD([rows], **SGD)
            optimizer.state[rows]["momentum_buffer"] = velocity
            with self.autocast:
                value = loss(self.features, rows, torch.searchsorted(drawn, target))
            value.backward()
            optimizer.step()
            weight[drawn], momentum[drawn] = rows.detach(), velocity

        return step


def _linear(features: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(features, weight).float(), target)


def _arcface(features: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    cosines = F.linear(F.normalize(features), F.normalize(weight)).float()
    own = cosines.gather(1, target[:, None])
    sine = (1 - own.square()).clamp(min=1e-6).sqrt()
    penalised = own * math.cos(MARGIN.margin) - sine * math.sin(MARGIN.margin)
    return F.cross_entropy(MARGIN.scale * cosines.scatter(1, target[:, None], penalised), target)


def each_path(step: Step, suffix: str = "") -> dict[str, Step]:
    def forcing(gains: bool) -> object:
        with patch.object(_choice, "gains", lambda *_: gains):
            return step()

    forced = {name + suffix: partial(forcing, gains) for name, gains in PATHS.items()}
    return {f"trainops{suffix}": step, **forced}


def head_steps(problem: Problem, plain: Loss) -> dict[str, Step]:
    return {
        "Floor": problem.floor(),
        **each_path(problem.ours()),
        "compiled": problem.peer(torch.compile(plain, dynamic=False)),
        **each_path(problem.ours(WORKSPACE), BOUNDED),
        "eager": problem.peer(plain),
    }


def sampled_steps() -> dict[str, Step]:
    problem = _sampled(FACES)
    return {
        "trainops": problem.training(),
        "eager": problem.plain_sampled_training(_arcface),
        "compiled": problem.plain_sampled_training(torch.compile(_arcface, dynamic=False)),
    }


def _sampled(shape: tuple[int, int, int]) -> Problem:
    return Problem(shape, torch.float32, margin=MARGIN, sample_rate=SAMPLE_RATE, sparse_grad=True)


def _measure(steps: dict[str, Step]) -> tuple[dict[str, float], dict[str, float]]:
    """Milliseconds and extra MiB."""
    # Matrix products run the GPU into its power limit, which slows whatever comes next. So the
    # close contenders run for long, and in both orders.
    close = {name: step for name, step in steps.items() if name not in _FAR_BEHIND}
    forth, back = (
        wall_times(dict(order), 2, 10) for order in (close.items(), reversed(close.items()))
    )
    seconds = {name: (forth[name] + back[name]) / 2 for name in close}
    memory = {}
    for name, step in steps.items():
        if name != "Floor":
            memory[name] = extra_bytes(step) / MIB
        if name in _FAR_BEHIND:
            seconds[name] = _mean_seconds(step, _FAR_BEHIND[name])
    return {name: 1e3 * seconds[name] for name in steps}, memory


def _mean_seconds(warm_step: Step, repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        warm_step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _add_ratios(table: Table, case: str, millis: dict[str, float], suffixes: list[str]) -> None:
    for suffix in suffixes:
        paths = "trainops", *PATHS
        ratios = {path: millis[path + suffix] / millis["Floor"] for path in paths}
        table.rows.append({"Case": case + suffix, **ratios})


def linear_tables(over_floor: Table) -> list[Table]:
    peers = linear_losses()
    missing = ", ".join(name for name, loss in peers.items() if loss is None)
    times = Table(
        "Linear head: milliseconds",
        "Wall time of forward and backward in bf16. trainops exchanges through an explicit NCCL "
        f"group of {nccl_group().size()}; the peers exchange nothing. The floor is the three bare "
        "matrix products. 256 MiB is `max_workspace_bytes`. Cut Cross-Entropy runs without its "
        "gradient filter. The close contenders run ten steps at a time, in both orders."
        + f" Not available here: {missing}."
        * bool(missing),
    )
    memory = Table("Linear head: extra MiB", "The peak of the same steps, gradients included.")
    for shape in (FACES, WORDS):
        case, problem = "{} x {} x {:,}".format(*shape), Problem(shape, torch.bfloat16)
        name = {"Rows x features x classes": case}
        others = {name: problem.peer(loss) for name, loss in peers.items() if loss}
        millis, mib = _measure(head_steps(problem, _linear) | others)
        del problem, others
        _add_ratios(over_floor, case, millis, ["", BOUNDED])
        ratios = {"compiled / trainops": millis["compiled"] / millis["trainops"]}
        if "Cut CE" in millis:
            ratios["Cut CE / trainops, 256 MiB"] = millis["Cut CE"] / millis["trainops, 256 MiB"]
        times.rows.append({**name, **millis, **ratios})
        memory.rows.append({**name, "Weight gradient": 2 * shape[1] * shape[2] / MIB, **mib})
    return [times, memory]


def arcface_table(over_floor: Table) -> Table:
    table = Table(
        "ArcFace head: milliseconds and extra MiB",
        "{} rows x {} features x {:,} classes, fp32 weights under bf16 autocast. ".format(*FACES)
        + "A full step includes sampling, and SGD with momentum and weight decay on those rows.",
    )
    whole, problem = "forward and backward", Problem(FACES, torch.float32, margin=MARGIN)
    works = {
        whole: head_steps(problem, _arcface),
        f"full step, {SAMPLE_RATE:.0%} sampled": sampled_steps(),
    }
    figures = {work: _measure(steps) for work, steps in works.items()}
    _add_ratios(over_floor, "ArcFace, fp32 weights", figures[whole][0], [""])
    for work, steps in works.items():
        millis, mib = figures[work]
        busy = {name: 1e3 * gpu_time(step) for name, step in steps.items()}
        for unit, row in (("wall ms", millis), ("GPU ms", busy), ("MiB", mib)):
            table.rows.append({"Work": f"{work}: {unit}", **row})
    return table


def scaling_table() -> Table:
    table = Table(
        "ArcFace training as the classes grow: milliseconds and GiB",
        "Full steps on {} rows x {} features, fp32 weights under bf16 autocast, SGD with momentum. "
        "Memory is the whole peak, with weights and momentum. All classes run in a 1 GiB "
        "workspace.".format(*FACES),
    )
    for classes in (1_000_000, 2_500_000, 5_000_000, 10_000_000):
        row: dict[str, str | float | None] = {"Classes": f"{classes:,}"}
        for name, build in (("all classes", _full_training), ("10% sampled", _sampled_training)):
            torch.cuda.empty_cache()
            before = torch.cuda.memory_allocated()
            step = build((*FACES[:2], classes))
            row[f"{name}: ms"] = 1e3 * wall_times({name: step}, rounds=1, repeats=4)[name]
            row[f"{name}: GiB"] = (
                torch.cuda.memory_allocated() - before + extra_bytes(step)
            ) / 2**30
            del step
        table.rows.append(row)
    torch.cuda.empty_cache()
    return table


def _full_training(shape: tuple[int, int, int]) -> Step:
    return Problem(shape, torch.float32, margin=MARGIN).training(workspace=1024 * MIB)


def _sampled_training(shape: tuple[int, int, int]) -> Step:
    return _sampled(shape).training()


def run() -> list[Table]:
    over_floor = Table(
        "Head: time over the three bare products",
        "From the tables below. trainops takes one of the two paths beside it. Only Hopper has the "
        "epilogue: elsewhere both are the separate loss.",
    )
    # The ArcFace table comes last, since its profiler slows every later launch.
    return [over_floor, *linear_tables(over_floor), scaling_table(), arcface_table(over_floor)]


if __name__ == "__main__":
    tables = run()
    if nccl_group().rank() == 0:
        print(*tables, sep="\n")
    torch.distributed.destroy_process_group()
