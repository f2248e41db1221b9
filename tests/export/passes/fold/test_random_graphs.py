"""Whatever the rules do to a random graph, it must compute what it did before."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.export.passes.fold.graphs import Graph

SIZE = 4  # of every axis, so that a fold along the wrong one has the right shape


def grow(g, values):
    """Adds a random layer. Every value has the shape (n, SIZE, SIZE, SIZE)."""
    pick = g.random.choice

    def conv(source):
        kernel, step = pick([1, 1, 2, 3], 2), pick([1, 1, 2], 2)
        total = (kernel - 1) * step
        before = g.random.integers(total + 1)
        pads = [*before.tolist(), *(total - before).tolist()]
        group, bias = int(pick([1, 1, 2, 4])), pick([True, False])
        return g.conv(source, SIZE, SIZE, kernel, group, bias, pads=pads, dilations=step.tolist())

    def norm(source):
        return g.bn(source, SIZE, g.random.uniform(0.5, 1.5, SIZE) * pick([1] * 9 + [-1], SIZE))

    def arithmetic(source):
        shape = [(), (SIZE,), (SIZE, 1), (SIZE, 1, 1), (1, SIZE, 1, 1), (SIZE, SIZE)][pick(6)]
        operands = [source, g.weight(*shape)]
        return g.op(pick(["Add", "Sub", "Mul"]), *operands[:: pick([1, -1])])

    def regroup(source):
        y = g.op("Reshape", source, [-1, 2, 2, 2, 2, SIZE])
        y = g.op("Transpose", y, perm=[0, *(1 + g.random.permutation(5)).tolist()])
        return g.op("Reshape", y, [-1, SIZE, SIZE, SIZE])

    def pool(source):
        counting = {"count_include_pad": int(pick(2))}
        op, extra = [("MaxPool", {}), ("AveragePool", counting)][pick(2)]
        return g.op(op, source, kernel_shape=[2, 2], pads=[0, 0, 1, 1], **extra)

    def concat(source):
        joined = g.op("Concat", source, str(pick(values)), axis=1)
        return g.conv(g.bn(joined, 2 * SIZE) if pick(2) else joined, 2 * SIZE, SIZE)

    def branches(source):
        total = norm(conv(source))
        for _ in range(pick([1, 2, 3])):
            total = g.op(pick(["Add", "Sub"]), total, pick([conv, norm, arithmetic, str])(source))
        return total

    layers = [
        *(conv, conv, norm, norm, norm, arithmetic, regroup, pool, concat, branches),
        lambda source: g.op("Tanh", source),
        lambda source: g.op("Add", source, str(pick(values))),
        lambda source: g.op("MatMul", source, g.weight(SIZE, SIZE)),
        lambda source: g.op(
            "ConvTranspose", source, g.weight(SIZE, 2, 3, 3), group=2, pads=[1] * 4
        ),
        lambda source: g.op("Transpose", source, perm=[0, *(1 + g.random.permutation(3)).tolist()]),
    ]
    values.append(pick(layers)(values[-1] if pick(5) else str(pick(values))))


@settings(max_examples=250)
@given(seed=st.integers(0, 2**32), layers=st.integers(2, 10), opset=st.sampled_from([11, 13, 18]))
@pytest.mark.slow
def test_folding_preserves_every_output(tmp_path, seed, layers, opset):
    g, values = Graph("n", SIZE, SIZE, SIZE, seed=seed, opset=opset), ["x"]
    for _ in range(layers):
        grow(g, values)
    outputs = dict.fromkeys([values[-1], str(g.random.choice(values[1:]))])
    report = g.fold(tmp_path, *outputs, tolerance=1e-4)
    assert all(bool(fate.reason) != bool(fate.into) for fate in report.batch_norms)
