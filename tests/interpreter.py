"""Runs Triton kernels on the CPU. Triton reads that setting on import, so it takes a process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version


def run_interpreted(function):
    triton = Version(pytest.importorskip("triton").__version__)
    if triton < Version("3.7") and Version(np.__version__) >= Version("2.4"):
        pytest.skip("this Triton's interpreter needs numpy below 2.4")
    code = f"from {function.__module__} import {function.__name__} as run; run()"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=root, check=True)
