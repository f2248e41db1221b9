"""Checks each component that trainops can use, and says how to get the ones that are missing."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from trainops.runtime import _extension
from trainops.runtime._torch_private import shows_communicators

from ..core._errors import ExportError
from ..engine._editions import choose_edition, installed_editions


@dataclass(frozen=True)
class Finding:
    component: str
    works: bool
    detail: str  # with the fix, if it does not work


def examine(build: bool) -> Iterator[Finding]:
    """With `build`, also compiles whatever part of the extension is not cached."""
    checks: dict[str, Callable[[], str]] = {
        "torch": lambda: f"{torch.__version__} on Python {platform.python_version()}",
        "CUDA": _cuda,
        "C++ compiler": _cpp_compiler,
        "nvcc": _nvcc,
        **{f"extension: {name}": partial(_library, name, build) for name in _extension.LIBRARIES},
        "NCCL": _nccl,
        "ONNX Runtime": _onnxruntime,
        "TensorRT": _tensorrt,
        "pycuda": _pycuda,
    }
    for component, check in checks.items():
        try:
            yield Finding(component, True, check())
        except Exception as error:  # a broken installation may raise anything
            yield Finding(component, False, str(error))


def _need_cuda_build() -> None:
    if torch.version.cuda is None:
        raise ExportError("This torch has no CUDA. Install a CUDA build from pytorch.org.")


def _cuda() -> str:
    _need_cuda_build()
    if not torch.cuda.is_available():
        raise ExportError(
            f"torch has CUDA {torch.version.cuda} but sees no GPU, so training runs on the CPU. "
            "Check the driver with `nvidia-smi`, and CUDA_VISIBLE_DEVICES."
        )
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    gpus = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return f"{torch.version.cuda}; {gpus}"


def _cpp_compiler() -> str:
    name = os.environ.get("CXX", "c++")
    if not shutil.which(name):
        raise ExportError(f"Found no {name}. Install g++ (`apt install g++`), or set CXX.")
    return subprocess.check_output([name, "--version"], text=True).splitlines()[0]


def _nvcc() -> str:
    _need_cuda_build()
    nvcc = _extension.find_cuda_home() / "bin" / "nvcc"
    version = subprocess.check_output([nvcc, "--version"], text=True).split(", V")[-1].split()[0]
    return f"{version} at {nvcc}"


def _library(name: str, build: bool) -> str:
    path = _extension.build(name) if build else _extension.cached_path(name)
    if not path.exists():
        raise ExportError(
            "Not built yet. It builds on first use, or with `trainops doctor --build`."
        )
    _extension.load(path)
    return str(path)


def _nccl() -> str:
    if not (dist.is_available() and dist.is_nccl_available()):
        raise ExportError("This torch has no NCCL. Install a CUDA build on Linux, or use gloo.")
    version = ".".join(map(str, torch.cuda.nccl.version()))
    if os.environ.get("TRAINOPS_DIRECT_NCCL") == "0":
        return f"{version}, through torch.distributed (TRAINOPS_DIRECT_NCCL=0)"
    if not shows_communicators():
        raise ExportError(
            f"{version}, but this torch hides its communicator, which slows SyncBN. "
            "Upgrade trainops, or install an earlier torch."
        )
    return f"{version}, called on the current stream"


def _onnxruntime() -> str:
    builds = [
        name
        for name in ("onnxruntime", "onnxruntime-gpu")
        if any(importlib.metadata.distributions(name=name))
    ]
    if len(builds) > 1:
        raise ExportError(
            "onnxruntime and onnxruntime-gpu overwrite each other. Uninstall both, then run "
            "`pip install onnxruntime-gpu`."
        )
    try:
        import onnxruntime
    except ImportError as error:
        raise ExportError(
            f"{error}. Run `pip install --force-reinstall onnxruntime-gpu`."
        ) from None
    providers = [p.removesuffix("ExecutionProvider") for p in onnxruntime.get_available_providers()]
    fix = "" if "CUDA" in providers else ". For CUDA, replace it with onnxruntime-gpu."
    return f"{onnxruntime.__version__}, built with {', '.join(providers)}{fix}"


def _tensorrt() -> str:
    choose_edition()
    return ", ".join(f"{name} {version}" for name, version in installed_editions().items())


def _pycuda() -> str:
    from trt_plugins._gpu import libraries

    libraries()
    import pycuda

    return str(pycuda.VERSION_TEXT)
