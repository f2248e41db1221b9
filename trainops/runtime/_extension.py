"""Builds, caches and loads the CUDA extension.

Each folder under csrc/ is one library, so a program compiles only the kernels it uses. The
libraries register torch ops and use no Python API: they need no Python headers, and one build
serves every Python version.
"""

import contextlib
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import torch

LIBRARIES = ("batchnorm", "cross_entropy", "pixels", "replay")
_SOURCES = Path(__file__).parents[1] / "csrc"
_COMPILE_SCRIPT = Path(__file__).with_name("_compile.py")
_LONGEST_BUILD_SECONDS = 3600

_loaded: dict[str, bool] = {}
_loading = threading.Lock()


class ExtensionError(RuntimeError):
    """The CUDA extension cannot be built or loaded."""


@torch.compiler.assume_constant_result
def available(library: str) -> bool:
    """Loads `library` on first use. False, after one warning, where plain torch must stand in."""
    if library not in _loaded:
        with _loading:
            if library not in _loaded:
                check_architectures(_visible_gpus())
                _loaded[library] = _load_or_warn(library)
    return _loaded[library]


def is_loaded(library: str) -> bool:
    return _loaded.get(library, False)


def is_loading() -> bool:
    return _loading.locked()


def check_architectures(gpus: set[tuple[int, int]]) -> None:
    """Code for X.Y runs on a later X.Z, and with +PTX on any later GPU."""
    chosen = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    entries = [re.fullmatch(r"(\d+)\.(\d+)[af]?(\+PTX)?", e) for e in re.findall(r"[^; ]+", chosen)]
    if not entries or None in entries:  # such as "Hopper", which torch expands
        return
    built = [((int(entry[1]), int(entry[2])), entry[3]) for entry in entries if entry]
    for gpu in sorted(gpus):
        if not any(target <= gpu and (ptx or target[0] == gpu[0]) for target, ptx in built):
            raise ExtensionError(
                f"TORCH_CUDA_ARCH_LIST={chosen} leaves out this machine's GPU. Add "
                f"{gpu[0]}.{gpu[1]} to it, or unset it."
            )


def _load_or_warn(library: str) -> bool:
    try:
        load(build(library))
    except ExtensionError as error:
        if os.environ.get("TRAINOPS_REQUIRE_CUDA") == "1":
            raise
        warnings.warn(
            f"trainops runs {library} in plain torch, several times slower: {error}\n"
            "Set TRAINOPS_REQUIRE_CUDA=1 to make this an error.",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    return True


def load(path: Path) -> None:
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise ExtensionError(
            f"{path} does not load ({error.__cause__ or error}). Delete it to have it rebuilt."
        ) from error


def cached_path(library: str) -> Path:
    """Where `library` is, or will be, kept for these sources, this torch and these GPUs."""
    if torch.version.cuda is None:
        raise ExtensionError(f"torch {torch.__version__} has no CUDA. Install a CUDA build.")
    host = platform.machine(), *platform.libc_ver()
    key = hashlib.sha256(
        f"{torch.__version__} {torch.version.cuda} {host} {_architectures()}".encode()
    )
    shared = [path for path in _SOURCES.iterdir() if path.is_file()]
    for source in sorted([*shared, *(_SOURCES / library).iterdir(), _COMPILE_SCRIPT]):
        key.update(source.name.encode() + source.read_bytes())
    return _cache_folder() / f"{library}-{key.hexdigest()[:16]}.so"


def build(library: str) -> Path:
    """Compiles `library` unless it is cached. Any number of processes may call this at once."""
    from filelock import FileLock

    target = cached_path(library)
    if target.exists():
        return target
    cuda_home = find_cuda_home()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # The operating system releases this lock when its holder dies.
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                _compile(library, cuda_home, target)
    except OSError as error:
        raise ExtensionError(
            f"cannot build in {target.parent} ({error}). "
            "Set TRAINOPS_CACHE_DIR to a folder you can write to."
        ) from error
    return target


def _compile(library: str, cuda_home: Path, target: Path) -> None:
    print(
        f"trainops: building the {library} CUDA kernels (once; a minute or two) in {target.parent}",
        file=sys.stderr,
        flush=True,
    )
    prefix = f"{target.stem}-build-"
    for abandoned in target.parent.glob(f"{prefix}*"):
        # On a shared folder the lock may be local, and a young build another machine's.
        with contextlib.suppress(OSError):
            if time.time() - abandoned.stat().st_mtime > _LONGEST_BUILD_SECONDS:
                shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as folder:
        # A child process, because torch takes these settings from the environment on import.
        result = subprocess.run(
            [sys.executable, "-P", _COMPILE_SCRIPT, _SOURCES / library, folder],
            env={
                **os.environ,
                "CUDA_HOME": str(cuda_home),
                "TORCH_CUDA_ARCH_LIST": _architectures(),
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if result.returncode != 0:
            log = target.with_suffix(".log")
            log.write_text(result.stdout)
            errors = [line for line in result.stdout.splitlines() if "error" in line.lower()]
            raise ExtensionError(
                f"the {library} kernels did not compile. `trainops doctor` checks the compilers, "
                f"and the whole output is in {log}.\n" + "\n".join(e[:300] for e in errors[-5:])
            )
        if not target.exists():  # another machine may have it mapped by now
            os.replace(Path(folder) / f"trainops_{library}.so", target)


def find_cuda_home() -> Path:
    """The CUDA toolkit to build with: CUDA_HOME, or else the first that matches torch's CUDA."""
    wanted = str(torch.version.cuda).split(".")[0]
    if chosen := os.environ.get("CUDA_HOME"):
        candidates = [Path(chosen) / "bin" / "nvcc"]
    else:
        wheels = importlib.util.find_spec("nvidia")
        folders = (wheels and wheels.submodule_search_locations) or []
        candidates = [
            *(Path(folder) / f"cu{wanted}" / "bin" / "nvcc" for folder in folders),
            *map(Path, filter(None, [shutil.which("nvcc")])),
            Path("/usr/local/cuda/bin/nvcc"),
        ]
    for nvcc in candidates:
        if not os.access(nvcc, os.X_OK):
            continue
        # nvcc on the PATH is often a wrapper script; a dry run says where the real one is.
        plan = subprocess.run(
            [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True
        ).stderr
        here = re.search(r"_HERE_=(.+)", plan)
        if here and f"__CUDACC_VER_MAJOR__={wanted} " in plan:
            return Path(here[1]).parent
    fix = f"run `pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]=={torch.version.cuda}.*'`"
    if int(wanted) < 13:  # its wheel of that name holds only ptxas
        fix = f"NVIDIA's CUDA Toolkit {torch.version.cuda}, since pip has no nvcc for it"
    raise ExtensionError(
        f"found no working nvcc for CUDA {wanted} (tried {', '.join(map(str, candidates))}). "
        f"Install g++ and {fix}, or set CUDA_HOME to a CUDA {wanted} toolkit."
    )


def _architectures() -> str:
    if chosen := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return chosen
    if not (found := _visible_gpus()):
        raise ExtensionError(
            "there is no GPU to build for. Name one, as in TORCH_CUDA_ARCH_LIST=9.0."
        )
    return ";".join(f"{major}.{minor}" for major, minor in sorted(found))


def _visible_gpus() -> set[tuple[int, int]]:
    return {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}


def _cache_folder() -> Path:
    if chosen := os.environ.get("TRAINOPS_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainops"
