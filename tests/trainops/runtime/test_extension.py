"""Building needs nvcc but no GPU. Each case runs in a process of its own, as a user's would."""

import contextlib
import os
import platform
import signal
import subprocess
import sys
import time

import pytest
import torch

from trainops.runtime import _extension

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")

# From TEST_SOURCES, which compile in a moment. The wheel's test builds the real ones.
LOAD = (
    "import os, pathlib; from trainops.runtime import _extension; "
    "_extension._SOURCES = pathlib.Path(os.environ['TEST_SOURCES']); "
    "print(_extension.available('replay'))"
)


@pytest.fixture(autouse=True)
def sources(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("csrc")
    (folder / "replay").mkdir()
    (folder / "replay" / "kernel.cu").write_text("__global__ void nothing() {}")
    monkeypatch.setenv("TEST_SOURCES", str(folder))


def start(code, cache, **settings):
    env = {"TRAINOPS_CACHE_DIR": str(cache), "TORCH_CUDA_ARCH_LIST": "9.0", **settings}
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@pytest.mark.slow
def test_ranks_race_for_one_build_after_a_killed_one(tmp_path):
    killed = start(LOAD, tmp_path)
    while not list(tmp_path.glob("*-build-*/build.ninja")):
        assert killed.poll() is None, killed.communicate()
        time.sleep(0.1)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    (young,) = tmp_path.glob("*-build-*")
    (abandoned := young.with_name(f"{young.name}-old")).mkdir()
    os.utime(abandoned, (0, 0))

    results = [rank.communicate() for rank in [start(LOAD, tmp_path) for _ in range(2)]]
    assert [output for output, _ in results] == ["True\n", "True\n"], results
    assert sum("building the replay CUDA kernels" in errors for _, errors in results) == 1
    # Where locks are local to each machine, a young build may be another machine's.
    assert list(tmp_path.glob("*-build-*")) == [young]

    # Once built, it needs no compiler; for another GPU it does.
    assert start(LOAD, tmp_path, CUDA_HOME="/nowhere").communicate()[0] == "True\n"
    other = start(LOAD, tmp_path, CUDA_HOME="/nowhere", TORCH_CUDA_ARCH_LIST="8.0")
    assert "ExtensionError: found no working nvcc" in other.communicate()[1]


@pytest.mark.slow
def test_without_a_compiler_there_is_one_warning_with_the_fix(tmp_path):
    process = start(f"{LOAD}; {LOAD}", tmp_path, CUDA_HOME="/nowhere", TRAINOPS_REQUIRE_CUDA="0")
    output, errors = process.communicate()
    assert output == "False\nFalse\n"
    assert errors.count("RuntimeWarning") == 1 and "pip install 'cuda-toolkit[nvcc" in errors


def test_each_libc_has_its_own_build(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    own = _extension.cached_path("replay")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.17"))
    assert _extension.cached_path("replay") != own


def test_cuda_12_is_not_told_to_get_nvcc_from_pip(monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(_extension.ExtensionError, match=r"NVIDIA's CUDA Toolkit 12\.8") as caught:
        _extension.find_cuda_home()
    assert "pip install" not in str(caught.value)


@pytest.mark.parametrize(
    ("chosen", "gpu", "fits"),
    [
        ("8.0;9.0a", (9, 0), True),
        ("8.0", (8, 6), True),
        ("7.5 8.0+PTX", (9, 0), True),
        ("Hopper", (9, 0), True),
        ("8.6", (8, 0), False),
        ("8.0 8.6", (9, 0), False),
        ("9.0+PTX", (8, 9), False),
    ],
)
def test_a_list_of_architectures_must_cover_the_gpu(monkeypatch, chosen, gpu, fits):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", chosen)
    refused = pytest.raises(_extension.ExtensionError, match=r"TORCH_CUDA_ARCH_LIST=.* leaves out")
    with contextlib.nullcontext() if fits else refused:
        _extension.check_architectures({gpu})


@pytest.mark.gpu
def test_without_a_compiler_the_gpu_still_trains(tmp_path):
    code = (
        "from tests.trainops.batchnorm.reference import Case, check\n"
        "check(Case((4, 3, 5), activation='silu', residual=True), 'cuda')"
    )
    process = start(code, tmp_path, CUDA_HOME="/nowhere", TRAINOPS_REQUIRE_CUDA="0")
    errors = process.communicate()[1]
    assert process.returncode == 0 and "runs batchnorm in plain torch" in errors, errors
