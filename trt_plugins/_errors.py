"""TensorRT reduces a plugin's exception to a failure code, so the exception is kept here."""

import contextlib
import threading
from collections.abc import Iterator


class PluginError(RuntimeError):
    """A plugin could not be registered, created or run."""


_this_thread = threading.local()


@contextlib.contextmanager
def keep_failure(layer: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _this_thread.failure = layer, error
        raise


def raise_if_failed() -> None:
    """Raises, once, the last error of a plugin on this thread. Does nothing if there was none.

    Call it when `execute_async_v3` returns False or `deserialize_cuda_engine` returns None.
    """
    if failure := vars(_this_thread).pop("failure", None):
        layer, error = failure
        raise PluginError(f"Plugin layer {layer!r} failed: {error}") from error
