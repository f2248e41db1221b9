"""Compiles one library of the extension: `python _compile.py SOURCE_FOLDER BUILD_FOLDER`."""

import os
import sys
from pathlib import Path


def compile_library(sources: Path, folder: Path) -> None:
    import ninja
    from torch.utils import cpp_extension

    # A virtual environment that was not activated has ninja, but not on the PATH.
    # An empty entry would stand for the working folder, and run programs from there.
    os.environ["PATH"] = os.pathsep.join(filter(None, [ninja.BIN_DIR, os.environ.get("PATH")]))
    # NVIDIA's wheels lack the unversioned name that the linker looks for.
    runtime = next(Path(os.environ["CUDA_HOME"]).glob("lib*/libcudart.so.*"), None)
    if runtime:
        (folder / "libcudart.so").symlink_to(runtime)
    cpp_extension.load(
        name=f"trainops_{sources.name}",
        sources=[str(path) for path in sorted([*sources.glob("*.cpp"), *sources.glob("*.cu")])],
        extra_cflags=["-O2"],
        extra_cuda_cflags=["-O3"],
        extra_ldflags=["-L.", "-ldl", "-s"],
        build_directory=str(folder),
        with_cuda=True,
        is_python_module=False,
    )


if __name__ == "__main__":
    compile_library(Path(sys.argv[1]), Path(sys.argv[2]))
