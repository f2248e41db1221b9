"""Building needs nvcc but no GPU. Each case runs in a process of its own, as a user's would."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")

LOAD = "from trainops.runtime import _extension; print(_extension.available('capture'))"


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

    results = [rank.communicate() for rank in [start(LOAD, tmp_path) for _ in range(2)]]
    assert [output for output, _ in results] == ["True\n", "True\n"], results
    assert sum("building the capture CUDA kernels" in errors for _, errors in results) == 1
    assert not list(tmp_path.glob("*-build-*"))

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


@pytest.mark.gpu
def test_without_a_compiler_the_gpu_still_trains(tmp_path):
    code = (
        "from tests.trainops.batchnorm.reference import Case, check\n"
        "check(Case((4, 3, 5), activation='silu', residual=True), 'cuda')"
    )
    process = start(code, tmp_path, CUDA_HOME="/nowhere", TRAINOPS_REQUIRE_CUDA="0")
    errors = process.communicate()[1]
    assert process.returncode == 0 and "runs batchnorm in plain torch" in errors, errors
