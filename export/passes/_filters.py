"""The weights of an antialiased resize along one axis."""

from ..graph._builder import Builder, Expr


def filter_matrix(g: Builder, distances: Expr, cubic: float | None) -> Expr:
    """From (new, old) distances in the coarser steps. `cubic` is Keys' a, or None for linear."""
    d = g.Abs(distances)
    if cubic is None:
        taps = g.Relu(1.0 - d)
    else:
        near = (d * (cubic + 2) - (cubic + 3)) * d * d + 1.0
        far = (((d - 5.0) * d + 8.0) * d - 4.0) * cubic
        taps = g.Where(d < 1.0, near, g.Where(d < 2.0, far, 0.0))
    return taps / g.ReduceSum(taps, [1])
