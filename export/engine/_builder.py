"""The process that runs TensorRT's builder: `python _builder.py JOB.json`.

It is a script, so that it starts without torch. It reports in lines of JSON after MARKER.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import trt_plugins

MARKER = "trainops-builder "


class BuildError(Exception):
    pass


def send(**event: Any) -> None:
    sys.stdout.write(f"\n{MARKER}{json.dumps(event)}\n")
    sys.stdout.flush()


def build(job: dict[str, Any]) -> None:
    trt = importlib.import_module(job["module"])
    if job["module"] == "tensorrt" and int(trt.__version__.split(".")[0]) < 10:
        raise BuildError(f"TensorRT {trt.__version__} is too old. Run `pip install -U tensorrt`.")
    logger = make_logger(trt)
    trt.init_libnvinfer_plugins(logger, "")
    trt_plugins.register(trt)
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # how the bindings report a null pointer
        raise BuildError(
            "The builder did not start. It needs an NVIDIA GPU and a recent driver; "
            "tensorrt-rtx builds without them."
        ) from error

    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)  # owns the weights until the build is over
    parse(parser, job["onnx"])

    config = builder.create_builder_config()
    (config.set_flag if job["tf32"] else config.clear_flag)(trt.BuilderFlag.TF32)
    if job["workspace_bytes"] is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job["workspace_bytes"])
    if job.get("turing"):
        add_turing(trt, config)
    add_profile(builder, network, config, job["shapes"])
    cache = job["timing_cache"] and attach_timing_cache(config, Path(job["timing_cache"]))
    monitor = make_monitor(trt)  # TensorRT holds only a pointer to it.
    config.progress_monitor = monitor

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        trt_plugins.raise_if_failed()
        raise BuildError("It found no way to run the network.")
    Path(job["engine"]).write_bytes(plan)
    if cache:
        Path(job["new_timing_cache"]).write_bytes(config.get_timing_cache().serialize())
    creators = [creator.name for creator in trt.get_plugin_registry().all_creators]
    send(done={"version": trt.__version__, "creators": creators})


def parse(parser: Any, path: str) -> None:
    parsed = parser.parse_from_file(path)
    trt_plugins.raise_if_failed()
    if not parsed:
        problems = [describe(parser.get_error(i)) for i in range(min(parser.num_errors, 3))]
        send(clear_log=True)  # It repeats these errors at length.
        raise BuildError(" ".join(problems) + " Change that part of the model, or supply a plugin.")


def describe(error: Any) -> str:
    place = f"Node {error.node_name()!r} ({error.node_operator()}): " if error.node() >= 0 else ""
    cause = error.desc().partition("[checkMacros")[0]  # without a GPU, CUDA's own error follows
    return place + cause.rstrip(". \n") + "."


def add_profile(builder: Any, network: Any, config: Any, shapes: dict[str, Any]) -> None:
    inputs = [network.get_input(i) for i in range(network.num_inputs)]
    if shape_inputs := [tensor.name for tensor in inputs if tensor.is_shape_tensor]:
        raise BuildError(
            f"The values of input {shape_inputs[0]!r} decide a shape, which a profile of sizes "
            "cannot bound. Make that input a constant of the model."
        )
    if dynamic := [tensor for tensor in inputs if -1 in tuple(tensor.shape)]:
        profile = builder.create_optimization_profile()
        for tensor in dynamic:
            profile.set_shape(tensor.name, *shapes[tensor.name])
        config.add_optimization_profile(profile)


def add_turing(trt: Any, config: Any) -> None:
    """Naming one kind of card drops the default, so all are named."""
    kinds = [kind for name, kind in trt.ComputeCapability.__members__.items() if "SM" in name]
    config.num_compute_capabilities = len(kinds)
    for index, kind in enumerate(kinds):
        if not config.set_compute_capability(kind, index):
            raise BuildError(f"This tensorrt-rtx cannot build for {kind.name}.")


def attach_timing_cache(config: Any, path: Path) -> Any:
    stored = path.read_bytes() if path.exists() else b""
    cache = config.create_timing_cache(stored)
    # TensorRT may answer a file that it cannot read with an empty cache, which would replace it.
    unread = cache is None or (bytes(cache.serialize())[:4] != stored[:4] and stored)
    if unread or not config.set_timing_cache(cache, False):
        raise BuildError(
            f"{path} is no timing cache of this TensorRT and GPU. Delete it, or name another file."
        )
    return cache


def make_logger(trt: Any) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if severity.name in ("INTERNAL_ERROR", "ERROR"):
                send(logged_error=message)
            elif severity.name == "WARNING":
                send(warning=message)

    return Logger()


def make_monitor(trt: Any) -> Any:
    phases: dict[str, list[int]] = {}  # [steps done, steps], each inside the one before

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            phases[name] = [0, max(steps, 1)]

        def phase_finish(self, name: str) -> None:
            phases.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            phases[name][0] = step + 1
            fraction = 0.0
            for done, steps in reversed(phases.values()):
                fraction = min((done + fraction) / steps, 1)
            send(progress=fraction)
            return True

    return Monitor()


if __name__ == "__main__":
    try:
        build(json.loads(Path(sys.argv[1]).read_text()))
    except (BuildError, trt_plugins.PluginError) as error:
        send(error=str(error))
    except Exception as error:
        send(error=f"{type(error).__name__}: {error}")
