"""Writes v1/: what users could store with commit 13a524e, and its ops' schemas.

With that commit installed, run `python -m tests.released.write_v1`. The files never change again:
a later release gets a script and a folder of its own.
"""

import contextlib
import json
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import trainops
import trainops_export
from tests.export.models import randomised
from tests.ranks import Ranks
from tests.released import interface, models

FOLDER = Path(__file__).parent / "v1"


def write_models():
    for make in models.torchvision_style, models.timm_style:
        plain = randomised(make()).train()
        save_file(plain.state_dict(), f"{make.__name__}.safetensors")
        torch.save(trainops.convert_sync_batchnorm(plain, fuse=True), f"{make.__name__}.pickle")
    model = torch.load("torchvision_style.pickle", weights_only=False).eval()
    torch.save(model.state_dict(), "syncbn_state.pt")
    program = torch.export.export(model, (models.images(),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # holds this machine's paths
    torch.export.save(program, "eval.pt2")

    def layer():
        return randomised(trainops.SyncBN(3, activation="leaky_relu", negative_slope=0.2)).train()

    head = trainops.ShardedClassifier(
        models.FEATURES, models.CLASSES, margin=trainops.ArcFace(30, 0.4), label_smoothing=0.1
    )
    parts = {
        "layer": layer(),
        "reverted": trainops.revert_sync_batchnorm(layer()),
        "head": head,
        "gathered": head.gather(),
        "margin": trainops.CosFace(20, 0.2),
        "loss": trainops.ShardedCrossEntropyLoss(models.CLASSES, label_smoothing=0.2),
        "parts_loss": trainops.ModelParallelCrossEntropy(),
        "optimizer": trainops.SparseSGD(head.parameters(), 0.5, momentum=0.9),
    }
    torch.save(parts, "parts.pickle")
    save_file({"head": head.weight.detach(), **parts["layer"].state_dict()}, "parts.safetensors")


def write_from_two_ranks():
    rank = dist.get_rank()
    head = trainops.ShardedClassifier(models.FEATURES, models.CLASSES, bias=True)
    backbone = trainops.convert_sync_batchnorm(models.backbone(), fuse=True)
    model = nn.ModuleDict({"backbone": backbone, "head": head})
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    x, labels = torch.randn(8, 3), torch.arange(8) % models.CLASSES
    wrapped = nn.parallel.DistributedDataParallel(backbone)
    head(wrapped(x[rank::2]), labels[rank::2]).backward()
    optimizer.step()

    with contextlib.chdir(FOLDER):
        trainops.save_checkpoint("checkpoint", model, optimizer, extra={"epoch": 3, "best": [0.5]})
        torch.save(head.state_dict(), f"head_rank{rank}.pt")
        subgroup = dist.new_group([0, 1])
        if rank == 0:
            torch.save(trainops.SyncBN(3, process_group=subgroup), "subgroup.pickle")
    values = {name: p.detach().tolist() for name, p in model.named_parameters()}
    for name, p in model.named_parameters():
        values[f"momentum.{name}"] = optimizer.state[p]["momentum_buffer"].tolist()
    return values | {f"backbone.{name}": b.tolist() for name, b in backbone.named_buffers()}


def write_checkpoint():
    ranks = Ranks(2)
    first, second = ranks.run(write_from_two_ranks)
    ranks.close()
    whole = {k: v + second[k] if "head." in k else v for k, v in first.items()}
    save_file({name: torch.tensor(v) for name, v in whole.items()}, "checkpoint.safetensors")


def write_exports():
    model, x = torch.load("torchvision_style.pickle", weights_only=False), models.images()
    trainops_export.export(model, x, "marked.onnx").save("export_report.json")
    trainops_export.verify(model, "marked.onnx", x).save("parity_report.json")
    trainops_export.export(model, x, "kept.onnx", batch_norm="keep")
    trainops_export.fold("kept.onnx", "kept.onnx").save("fold_report.json")
    Path("kept.onnx").unlink()
    trainops_export.export(model, x, "plugins.onnx", batch_norm="plugin")
    trainops_export.add_validation_loss("plugins.onnx", "loss.onnx", label_smoothing=0.1)
    trainops_export.build_engine("plugins.onnx", "plugins.engine", batch="1:2:4")
    Path("plugins.engine").unlink()  # large, and only its own TensorRT reads it; the record stays


def write_schemas():
    entries = sorted(interface.schemas().items())
    lines = ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in entries)
    Path("schemas.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    FOLDER.mkdir()
    torch.manual_seed(0)
    with contextlib.chdir(FOLDER):
        write_models()
        write_exports()
        write_schemas()
        write_checkpoint()
