"""One call into the extension, which exchanges over NCCL and leaves a C++ autograd node."""

from torch import Tensor

from ..stages._pool import max_pool
from ..stages._settings import is_untraced
from ._call import Call
from ._nccl import exchange_handle, sync_bn_op


def handle_for(call: Call) -> int | None:
    """The exchange handle, if nothing traces the call and the extension can run it."""
    return exchange_handle(call.group, call.x) if is_untraced(call.x) else None


def run(call: Call, handle: int) -> Tensor:
    x, pool = call.x, call.pool
    fused = pool if pool is not None and pool.fits_kernels(x) else None
    y = sync_bn_op()(x, call.residual, *call.running, *call.settings(), True, handle, fused)
    return y if fused is pool else max_pool(y, pool)
