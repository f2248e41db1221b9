"""Writes v2/: what users could store with commit e8ae51e and not before, and that commit's manual.

With that commit installed, run `python -m tests.released.write_v2 ITS_CHECKOUT`.
"""

import contextlib
import json
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import trainops
import trainops_export
from tests import manual
from tests.export.models import randomised
from tests.ranks import Ranks
from tests.released import interface, models
from trainops_export.cli import app

FOLDER = Path(__file__).parent / "v2"


def write_models():
    for make in models.torchvision_style, models.timm_style, models.mobile_style:
        model = trainops.convert_sync_batchnorm(
            randomised(make()).train(), fuse=True, fold="always"
        )
        for _ in range(2):
            model(models.images()).sum().backward()
        save_file(model.state_dict(), f"{make.__name__}.safetensors")
        torch.save(model, f"{make.__name__}.pickle")
    program = torch.export.export(model.eval(), (models.images(),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # holds this machine's paths
    torch.export.save(program, "eval.pt2")

    shape = models.FEATURES, models.CLASSES
    parts = {
        "combined": trainops.ShardedClassifier(
            *shape, margin=trainops.CombinedMargin(20, 1.0, 0.3, 0.1), sub_centres=2
        ),
        "adaptive": trainops.ShardedClassifier(*shape, margin=trainops.AdaFace()),
        "capped": trainops.ShardedClassifier(*shape, soft_cap=2.0),
        "marked": trainops.mark_sharded(nn.Embedding(*shape[::-1]), models.CLASSES),
    }
    for name in "combined", "adaptive", "capped":
        parts[name](torch.randn(6, models.FEATURES), torch.arange(6)).backward()
    parts["gathered"] = parts["capped"].gather()
    torch.save(parts, "parts.pickle")
    save_file(nn.ModuleDict(parts).state_dict(), "parts.safetensors")


def write_from_two_ranks():
    rank = dist.get_rank()
    head = trainops.ShardedClassifier(models.FEATURES, 8)
    counts = models.Counts({"seen": {3: 5}, "sums": [torch.ones(2), torch.zeros(1)]})
    model = nn.ModuleDict({"backbone": counts, "head": head})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    x, labels = torch.randn(8, 3), torch.arange(8)
    wrapped = nn.parallel.DistributedDataParallel(counts)
    head(wrapped(x[rank::2]), labels[rank::2]).backward()
    optimizer.step()

    with contextlib.chdir(FOLDER):
        trainops.save_checkpoint("checkpoint", model, optimizer, extra=Path("runs/first"))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, f"rank{rank}.pt")
        torch.save(head, f"head_rank{rank}.pickle")
        sized = trainops.convert_sync_batchnorm(nn.BatchNorm1d(3), group_size=2)
        if rank == 0:
            torch.save(sized, "sized.pickle")
    return head.weight.tolist(), optimizer.state[head.weight]["exp_avg"].tolist()


def write_checkpoint():
    ranks = Ranks(2)
    first, second = ranks.run(write_from_two_ranks)
    ranks.close()
    whole = {
        name: torch.tensor(first[i] + second[i]) for i, name in enumerate(["weight", "exp_avg"])
    }
    save_file(whole, "checkpoint.safetensors")


def write_exports():
    model, x = models.plain_convolutions(), models.samples()
    save_file(model.state_dict(), "plain_convolutions.safetensors")
    trainops_export.export(model, x[:2], "fp32.onnx")
    trainops_export.export(model, x[:2], "int8.onnx", precision="int8", data=x).save(
        "int8_report.json"
    )
    trainops_export.quantize("fp32.onnx", "int8_cpu.onnx", x, target="onnxruntime").save(
        "quantize_report.json"
    )
    trainops_export.profile("fp32.onnx", seconds=0.01).save("profile_report.json")
    Path("fp32.onnx").unlink()
    trainops_export.export(models.Pads(), x[:2], "conditions.onnx", dynamic=["height"]).save(
        "conditions_report.json"
    )


def write_manual(checkout):
    """Its examples, and the signatures and flags of the names that it shows."""
    pages = {page: manual.code_blocks(checkout / page) for page in manual.pages(checkout)}
    text = "".join((checkout / page).read_text() for page in pages)
    shown = set(re.findall(r"\w+", "".join(re.findall(r"(?s)```.*?```|`.*?`", text))))
    shown |= {"functional", "__init__", "__call__", "__enter__", "__exit__", "forward"}
    parts = {
        "examples": {page: blocks for page, blocks in pages.items() if blocks},
        "signatures": {
            name: parameters
            for name, parameters in interface.signatures().items()
            if shown.issuperset(name.split("."))
        },
        "flags": interface.flags(app),
    }
    for name, entries in parts.items():
        lines = ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(entries.items()))
        Path(f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    FOLDER.mkdir()
    torch.manual_seed(0)
    with contextlib.chdir(FOLDER):
        write_models()
        write_exports()
        write_manual(Path(sys.argv[1]))
        write_checkpoint()
