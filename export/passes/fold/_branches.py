"""Parallel branches: the sum of convs on one input is one conv with the sum of their kernels.

A bare batch norm, or the input itself, is a conv with one tap. Kernels are lined up by where
their taps fall on the input, so sizes, dilations and pads may differ.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...graph._marks import FOLDED_KEY, MODULE_KEY, layer_name
from ...graph._nodes import attribute, node_like, op_type, padding, remove, required_input
from ...report import MergedBranches
from ._affine import Affine, Inexact
from ._conv import scaled_outputs
from ._norms import as_affine
from ._weights import is_shared, note_folded, rounded, store, weight_of

# 1x3 and 3x1 become 3x3. But 7x7 would run slower than 1x7 and 7x1.
MAX_GROWTH_IN_TAPS = 1.5


@dataclass(eq=False)
class _Term:
    """`sign * value`, where `nodes` compute value = affine(conv(source)) or affine(source)."""

    value: ir.Value
    sign: float
    source: ir.Value
    affine: Affine
    conv: ir.Node | None
    nodes: list[ir.Node]


@dataclass
class _Kernel:
    weight: np.ndarray
    bias: np.ndarray
    taps: list[np.ndarray]  # for each axis, the offsets on the input


@dataclass
class Merge:
    conv: ir.Node
    absorbed: list[ir.Node]
    report: MergedBranches


def merge_branches(model: ir.Model) -> Iterator[Merge]:
    roots = [node for node in model.graph.all_nodes() if _is_sum(node) and not _is_partial(node)]
    for root in roots:
        sums, terms = _flatten(root)
        merges, left = [], dict.fromkeys(terms)
        for group in _groups(terms):
            with suppress(Inexact):
                merges.append(_merge(group, root))
                for term in group:
                    del left[term]
        if merges:
            addends = [(merge.conv.outputs[0], 1.0) for merge in merges]
            _replace_sum(root, addends + [(term.value, term.sign) for term in left])
            for node in sums + [node for merge in merges for node in merge.absorbed]:
                remove(node)
            yield from merges


def _is_sum(node: ir.Node | None) -> bool:
    return node is not None and op_type(node) in ("Add", "Sub", "Sum") and not as_affine(node)


def _own_producer(value: ir.Value) -> ir.Node | None:
    """The value's producer, if it works for a single reader."""
    uses = tuple(value.uses())
    private = len(uses) == 1 and not value.is_graph_output() and uses[0].node.graph is value.graph
    return value.producer() if private else None


def _is_partial(node: ir.Node) -> bool:
    return _own_producer(node.outputs[0]) is not None and _is_sum(node.outputs[0].consumers()[0])


def _flatten(root: ir.Node) -> tuple[list[ir.Node], list[_Term]]:
    """The nodes of a sum, each before its operands' nodes, and its terms from left to right."""
    sums, terms = [], []
    stack = [(root.outputs[0], 1.0)]
    while stack:
        value, sign = stack.pop()
        node = root if value is root.outputs[0] else _own_producer(value)
        if node is not None and _is_sum(node):
            sums.append(node)
            for index in reversed(range(len(node.inputs))):
                negated = node.op_type == "Sub" and index == 1
                stack.append((required_input(node, index), -sign if negated else sign))
        else:
            terms.append(_term(value, sign))
    return sums, terms


def _term(value: ir.Value, sign: float) -> _Term:
    term = _Term(value, sign, value, Affine.of(sign, 0.0), None, [])
    with suppress(Inexact):
        while (node := _own_producer(term.source)) and (found := as_affine(node)):
            term.source, term.affine = required_input(node, found[0]), term.affine.after(found[1])
            term.nodes.append(node)
        if node is not None and op_type(node) == "Conv":
            term.source, term.conv = required_input(node), node
            term.nodes.append(node)
    return term


def _groups(terms: list[_Term]) -> list[list[_Term]]:
    """Terms with one input whose outputs have one shape at any input size. A conv comes first."""
    groups = defaultdict(list)
    keeps_shape = {}
    for term in terms:
        if term.conv is None or (weight := required_input(term.conv, 1).const_value) is None:
            continue
        channels, per_group, *kernel = weight.shape.numpy()
        if (pads := padding(term.conv, tuple(kernel))) is None:
            continue
        ones, count = (1,) * len(kernel), attribute(term.conv, "group", 1)
        strides = tuple(attribute(term.conv, "strides", ones))
        growth = pads.sum(0) - (np.array(kernel) - 1) * attribute(term.conv, "dilations", ones)
        key = term.source, channels, count, strides, tuple(growth)
        groups[key].append(term)
        if channels == per_group * count and strides == ones and not growth.any():
            keeps_shape[term.source] = key
    for term in terms:
        if term.conv is None and term.source in keeps_shape:
            groups[keeps_shape[term.source]].append(term)
    return [group for group in groups.values() if len(group) > 1]


def _kernel(term: _Term, host: ir.Node) -> _Kernel:
    if term.conv is None:
        channels, per_group, *kernel = weight_of(host).shape
        scale, shift = term.affine.along(1, channels, layer_name(host))
        weight = np.zeros((channels, per_group))
        weight[np.arange(channels), np.arange(channels) % per_group] = scale
        one_tap = [np.zeros(1, int)] * len(kernel)
        return _Kernel(weight.reshape(*weight.shape, *[1] * len(kernel)), shift, one_tap)
    weight, bias = scaled_outputs(term.conv, term.affine)
    pads = padding(term.conv, weight.shape[2:])
    assert pads is not None
    dilations = attribute(term.conv, "dilations", [1] * (weight.ndim - 2))
    taps = [np.arange(weight.shape[2 + i]) * step - pads[0, i] for i, step in enumerate(dilations)]
    return _Kernel(weight, bias, taps)


def _add_kernels(kernels: list[_Kernel]) -> _Kernel:
    taps = []
    for offsets in zip(*(kernel.taps for kernel in kernels), strict=True):
        used = np.unique(np.concatenate(offsets))
        taps.append(np.arange(used[0], used[-1] + 1, np.gcd.reduce(np.diff(used)) or 1))
    size = [len(offsets) for offsets in taps]
    if np.prod(size) > MAX_GROWTH_IN_TAPS * sum(kernel.weight[0, 0].size for kernel in kernels):
        raise Inexact("one conv would be slower than its branches")
    weight = np.zeros((*kernels[0].weight.shape[:2], *size))
    for kernel in kernels:
        places = np.ix_(*map(np.arange, weight.shape[:2]), *map(np.searchsorted, taps, kernel.taps))
        weight[places] += kernel.weight
    return _Kernel(weight, np.sum([kernel.bias for kernel in kernels], axis=0), taps)


def _merge(terms: list[_Term], root: ir.Node) -> Merge:
    """Inserts the merged conv before `root`, or raises Inexact with nothing changed."""
    convs = [term.conv for term in terms if term.conv is not None]
    host = convs[0]
    kernels = [_kernel(term, host) for term in terms]
    merged = _add_kernels(kernels)
    weight, bias = rounded(merged.weight, host), rounded(merged.bias, host)

    pads = padding(host, kernels[0].weight.shape[2:])
    assert pads is not None and root.graph is not None
    reach = zip(pads[1], merged.taps, kernels[0].taps, strict=True)
    attributes = {
        "group": attribute(host, "group", 1),
        "strides": attribute(host, "strides", [1] * len(merged.taps)),
        "kernel_shape": weight.shape[2:],
        "dilations": [int(taps[1] - taps[0]) if len(taps) > 1 else 1 for taps in merged.taps],
        "pads": [-int(taps[0]) for taps in merged.taps]
        + [int(pad + taps[-1] - own[-1]) for pad, taps, own in reach],
    }
    conv = node_like(host.outputs[0], "Conv", [terms[0].source], attributes)
    conv.metadata_props[MODULE_KEY] = layer_name(host)
    root.graph.insert_before(root, conv)
    store(conv, 1, merged.weight, weight)
    store(conv, 2, merged.bias, bias)
    for branch in convs:
        note_folded(conv, branch.metadata_props.get(FOLDED_KEY, "").splitlines())

    names = [layer_name(term.nodes[-1]) if term.nodes else "(the input)" for term in terms]
    copied = weight.nbytes if any(is_shared(branch.inputs[1]) for branch in convs) else 0
    absorbed = [node for term in terms for node in term.nodes]
    return Merge(conv, absorbed, MergedBranches(layer_name(host), names, copied))


def _replace_sum(root: ir.Node, addends: list[tuple[ir.Value, float]]) -> None:
    assert root.graph is not None
    old, total = root.outputs[0], addends[0][0]
    for value, sign in addends[1:]:
        node = node_like(old, "Add" if sign > 0 else "Sub", [total, value])
        node.metadata_props.update(root.metadata_props)
        root.graph.insert_before(root, node)
        total = node.outputs[0]
        total.shape = None  # a later term may still broadcast it
    total.name, total.type, total.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(total, replace_graph_outputs=True)
