"""Tries the rules on every batch norm, and records what became of each."""

import onnx_ir as ir

from ...graph._guard import remove_guard
from ...graph._marks import layer_name
from ...graph._onnx_file import weight_bytes
from ...report import FoldReport, MergedBranches
from .._simplify import finish, simplify, sparing_unknown_nodes, tidy
from ..quantise._rewrites import keep_from_rewrites
from ._affine import Affine, Inexact
from ._branches import merge_branches
from ._norms import USES_BATCH_STATISTICS, Norm, find_norms
from ._plan import Plan
from ._rules import BACKWARD, FORWARD
from ._weights import forget_exact_values, note_folded

# A merge can free a batch norm behind the sum, and folding that can allow another merge.
MAX_ROUNDS = 4


def fold_graph(model: ir.Model, path: str, *, keep: bool = False) -> FoldReport:
    """Simplifies the model in place and, unless told to `keep` them, folds its batch norms."""
    size_before = weight_bytes(model)
    remove_guard(model)
    with sparing_unknown_nodes(model):
        simplify(model)
        norms = find_norms(model)
        merges = [] if keep else _Folder(norms).run(model)
        forget_exact_values(model)
        tidy(model)
    keep_from_rewrites(model)
    finish(model)

    fates = [norm.fate for norm in norms]
    for fate in fates:
        if keep and not fate.reason:
            fate.reason = "folding is switched off"
    notes = [
        f"{fate.name} has no running statistics in use, so the output depends on the batch."
        for fate in fates
        if fate.reason == USES_BATCH_STATISTICS
    ]
    return FoldReport(path, fates, merges, size_before, weight_bytes(model), notes=notes)


class _Folder:
    def __init__(self, norms: list[Norm]) -> None:
        self.norms = [norm for norm in norms if norm.fate.reason != USES_BATCH_STATISTICS]
        self.owners = {node: norm for norm in self.norms for node in norm.nodes}

    def run(self, model: ir.Model) -> list[MergedBranches]:
        merges = []
        for norm in self.norms:
            self._attempt(norm, forward=False)
        for _ in range(MAX_ROUNDS):
            found = list(merge_branches(model))
            if not found:
                break
            for merge in found:
                self._record(merge.absorbed, [merge.conv])
                merges.append(merge.report)
            for norm in self.norms:
                self._attempt(norm, forward=False)
        for norm in reversed(self.norms):
            self._attempt(norm, forward=True)
        return merges

    def _attempt(self, norm: Norm, forward: bool) -> None:
        fate, plan, identity = norm.fate, Plan(BACKWARD, FORWARD), Affine.of(1.0, 0.0)
        if fate.action == "folded":
            return
        try:
            if forward:
                plan.forward_into(norm.nodes[0], 0, identity)
            else:
                plan.back_into(norm.nodes[-1], identity)
        except Inexact as refusal:
            reasons = [fate.reason, str(refusal)] if forward else [str(refusal)]
            fate.reason = "; ".join(dict.fromkeys(reasons))
        else:
            plan.apply()
            self._record(plan.absorbed, plan.layers)
            fate.copied_bytes = plan.copied_bytes

    def _record(self, absorbed: list[ir.Node], layers: list[ir.Node]) -> None:
        fates = [self.owners[node].fate for node in absorbed if node in self.owners]
        for fate in fates:
            fate.action, fate.reason = "folded", ""
            fate.into = [layer_name(layer) for layer in layers]
        for layer in layers:
            note_folded(layer, [fate.name for fate in fates])
