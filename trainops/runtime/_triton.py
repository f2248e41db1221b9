"""Whether kernels that are written in Triton can run."""

import functools
import warnings


@functools.cache
def triton_runs() -> bool:
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # compiles its launcher
    except Exception as error:
        warnings.warn(
            f"trainops takes slower paths, since Triton does not run here: {error!r}. "
            "It needs the triton package, a C compiler and Python's headers.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
