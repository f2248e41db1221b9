"""What the head's Triton kernels take of a GPU: `python -m benchmarks.head_resources`.

This compiles them ahead of time, so it needs no GPU. It fails if a kernel outgrows Hopper's
shared memory, or misses its tensor cores or its tensor copies.
"""

import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from benchmarks.table import Table
from trainops.head.epilogue import _kernels
from trainops.head.epilogue._stages import Product

GPU, SHARED_BYTES = 90, 227 * 1024
ROWS, CLASSES = 1024, 1 << 17


def launch_cases() -> Iterator[str]:
    """Launches the kernels on tensors without memory. Yields the name of each case after it."""

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    statistics, each_row, each_class = empty(ROWS, 6), empty(ROWS), empty(CLASSES)
    labels, is_needed = empty(ROWS, dtype=torch.int64), empty(dtype=torch.bool)
    out = empty(ROWS, CLASSES, dtype=torch.bfloat16)
    for width, extra in itertools.product([512, 2048], [None, each_class]):
        name = f"{'plain' if extra is None else 'all options'}, {width}"
        features, factors = (empty(n, width, dtype=torch.bfloat16) for n in (ROWS, CLASSES))
        product = Product(features, factors, extra)
        options = statistics, labels, 0, extra, extra is not None
        _kernels.add_statistics(product, *options, each_row, out)
        _kernels.write_exponentials(product, each_row, each_row, is_needed, out)
        yield name
        _kernels.add_statistics(product, *options, None, None)
        _kernels.write_exponentials(product, each_row, each_row, None, out)
        yield f"{name}, bounded"


def compile_for(kernel: Any, *arguments: Any, **options: int) -> Any:
    """Specialised on the arguments, as a launch would be."""
    target = GPUTarget("cuda", GPU, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    parsed, *specialised = kernel._pack_args(backend, options, *bind(*arguments, **options))
    return triton.compile(ASTSource(kernel, *specialised), target, vars(parsed))


def resources(compiled: Any) -> tuple[dict[str, Any], list[str]]:
    """The figures, and what is wrong with them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = dict(re.findall(r"(REG|STACK):(\d+)", text))
    shared = compiled.metadata.shared
    figures = {"Registers": usage["REG"], "Spilled bytes": usage["STACK"], "Shared bytes": shared}
    faults = ["too much shared memory"] * (shared > SHARED_BYTES)
    if "tt.dot" in compiled.asm["ttir"]:
        loop = min((body for body in _loops(text) if "HGMMA" in body), key=len, default="")
        faults += [f"no {name}" for name in ("HGMMA", "UTMALDG") if name not in loop]
    return figures, faults


def _loops(sass: str) -> Iterator[str]:
    """The code that each backward branch repeats."""
    code = {int(at, 16): line for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    for end, line in code.items():
        if branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", line):
            yield "\n".join(code[at] for at in range(int(branch[1], 16), end, 16))


def run() -> list[Table]:
    table = Table(f"The head's kernels under Triton {triton.__version__}", "Compiled, not run.")
    with patch.object(_kernels, "_launch") as launch:
        for case in launch_cases():
            for (kernel, _, _, *arguments), options in launch.call_args_list:
                figures, faults = resources(compile_for(kernel, *arguments, **options))
                place = {"Case": case, "Kernel": kernel.__name__}
                table.rows.append({**place, **figures, "Faults": ", ".join(faults)})
            launch.reset_mock()
    return [table]


if __name__ == "__main__":
    (table,) = run()
    print(table)
    raise SystemExit(any(row["Faults"] for row in table.rows))
