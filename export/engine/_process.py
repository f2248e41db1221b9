"""Runs the builder in a child process, where a crash cannot take the caller with it."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..core._errors import ExportError
from ..core._progress import step
from . import _builder


def run_builder(job: dict[str, Any], scratch: Path) -> tuple[dict[str, Any], list[str]]:
    """What the builder reports when it is done, and TensorRT's warnings."""
    (scratch / "job.json").write_text(json.dumps(job))
    events: dict[str, list[Any]] = defaultdict(list)
    with (
        step("Building the TensorRT engine") as show,
        subprocess.Popen(
            [sys.executable, "-P", _builder.__file__, scratch / "job.json"],
            env=_environment(job["module"], scratch),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as child,
    ):
        try:
            for line in child.stdout or ():
                kind, value = _event(line)
                events[kind].append(value)
                if kind == "progress":
                    show(value)
        except BaseException:
            child.kill()
            raise
    if not events["done"] or child.returncode:
        raise ExportError(_explain(events, child.returncode))
    return events["done"][0], list(dict.fromkeys(events["warning"] + events["logged_error"]))


def _event(line: str) -> tuple[str, Any]:
    if line.startswith(_builder.MARKER):
        with contextlib.suppress(ValueError):  # A crash may cut the line.
            return json.loads(line.removeprefix(_builder.MARKER)).popitem()
    return "output", line.strip()


def _explain(events: dict[str, list[Any]], status: int) -> str:
    if events["error"]:
        logged = [] if events["clear_log"] else events["logged_error"]
        message = f"TensorRT could not build the engine. {events['error'][0]}"
    else:
        logged = events["logged_error"] + list(filter(None, events["output"]))
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        message = (
            f"TensorRT's builder crashed ({cause}). If memory ran out, lower the largest batch "
            "or the workspace; otherwise try another version of TensorRT."
        )
    return "\n".join([message, *(f"  {line[:500]}" for line in list(dict.fromkeys(logged))[-3:])])


def _environment(module: str, scratch: Path) -> dict[str, str]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    torch = sys.modules.get("torch")  # which alone can have made another GPU current
    if torch and torch.cuda.is_initialized():
        index, visible = torch.cuda.current_device(), environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    # To look up a plugin, the RTX parser opens libtensorrt_rtx.so. Its wheel has only .so.1.
    libraries = importlib.util.find_spec(f"{module}_libs")
    if libraries and libraries.origin:
        for library in list(Path(libraries.origin).parent.glob("libtensorrt_rtx.so.*"))[:1]:
            (scratch / "libtensorrt_rtx.so").symlink_to(library)
            folders = str(scratch), environment.get("LD_LIBRARY_PATH")
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    return environment
