"""The built wheel, installed outside the checkout. Its dependencies come from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from trainops.runtime import _extension

ROOT = Path(__file__).parent.parent
PACKAGES = {"trainops": "trainops", "export": "trainops_export", "trt_plugins": "trt_plugins"}
MODEL = """
import torch, trainops

def make():
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()
    return trainops.convert_sync_batchnorm(torch.nn.Sequential(*layers), fuse=True)

if __name__ == "__main__":
    model = make()
    model(torch.randn(2, 3, 8, 8)).sum().backward()
    torch.save(model.state_dict(), "weights.pt")
    print(trainops.__file__)
"""


def run(*command, cwd, **settings):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "outputs")
    shutil.copytree(ROOT, home / "source", ignore=litter)
    # By way of the source distribution, so that it is checked too.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", home, "source", cwd=home)
    shutil.rmtree(home / "source")

    venv.create(home / "env")
    python, (wheel,) = home / "env/bin/python", home.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel, cwd=home)
    (packages,) = home.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return home


@pytest.mark.slow
def test_holds_every_file_of_the_packages(home):
    expected = {
        f"{package}/{file.relative_to(ROOT / folder)}"
        for folder, package in PACKAGES.items()
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and file.suffix != ".pyc"
    }
    with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.slow
def test_trains_and_exports_beside_a_file_named_export(home):
    (home / "export.py").write_text(MODEL)
    assert str(home / "env") in run(home / "env/bin/python", "export.py", cwd=home)
    arguments = "export export.py:make --weights weights.pt --input 1x3x8x8 -o model.onnx"
    output = run(home / "env/bin/trainops", *arguments.split(), cwd=home)
    assert "1 folded, 0 kept" in output and "Parity: passed" in output


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
@pytest.mark.slow
def test_doctor_builds_the_extension_without_a_gpu(home, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    settings = {"TRAINOPS_CACHE_DIR": str(home / "cache")}
    # test_node.py builds this one too. Its name holds the hash of its sources.
    (home / "cache").mkdir()
    shutil.copy(_extension.build("cross_entropy"), home / "cache")
    if int(torch.version.cuda.split(".")[0]) >= 13:
        settings["NVCC_APPEND_FLAGS"] = "--Ofast-compile=max"  # these kernels never run
    (compiler := home / "unoptimised-g++").write_text('#!/bin/sh\nexec g++ "$@" -O0')
    (stray := home / "ninja").write_text("#!/bin/sh\nexit 1")  # in the working folder
    for program in compiler, stray:
        program.chmod(0o755)
    settings["CXX"] = str(compiler)
    output = run(home / "env/bin/trainops", "doctor", "--build", cwd=home, **settings)
    states = dict(line.strip().split("  ", 1) for line in output.splitlines())
    for component in "torch", "nvcc", *(f"extension: {name}" for name in _extension.LIBRARIES):
        assert states[component].split()[0] == "ok"
    assert {"CUDA", "NCCL", "ONNX Runtime", "TensorRT", "pycuda"} <= states.keys()
    assert len(list((home / "cache").glob("*.so"))) == len(_extension.LIBRARIES)
