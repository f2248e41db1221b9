"""Builds the extension, and runs its C++ autograd node over the plain stages on the CPU.

On a GPU, test_loss.py runs that node over the kernels.
"""

import os
from unittest.mock import patch

import pytest
import torch

from trainops import sharded_cross_entropy
from trainops.loss import _stages
from trainops.runtime import _extension

from . import test_loss as cases

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")


def natively(case, *args):
    target = {} if torch.cuda.is_available() else {"TORCH_CUDA_ARCH_LIST": "8.0"}
    with patch.dict(os.environ, target):
        assert _extension.available("cross_entropy")
    with patch.object(_stages, "load_kernels", return_value=True):
        return case(*args)


@pytest.mark.slow
def test_the_extension_supplies_the_node_and_a_kernel_for_every_op():
    logits, target = cases.problem("cpu", (2, 3))
    loss = natively(sharded_cross_entropy, logits.requires_grad_(), target, 3)
    assert loss.grad_fn.name() == "ShardedLossBackward"
    for op in ("row_statistics", "row_losses", "logit_gradient", "unit_rows", "unit_rows_backward"):
        overload = getattr(torch.ops._trainops_cross_entropy, op).default
        assert overload.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA)


@pytest.mark.parametrize(
    "case",
    [
        cases.test_inplace_backward_reuses_the_logits,
        cases.test_inplace_backward_fails_loudly_where_the_logits_are_still_needed,
        cases.test_what_autograd_offers_around_the_loss,
        cases.test_autocast_changes_nothing,
        cases.test_a_single_row_without_a_batch_dimension,
        cases.nothing_counted,
    ],
)
def test_alone(case):
    natively(case, "cpu")


def test_in_place_on_a_view():
    natively(cases.test_any_layout, "cpu", cases.padded(5, 6), True)


def test_on_ranks(ranks):
    natively(lambda: None)  # builds once, and not while the ranks' clock runs
    ranks(2).run(natively, cases.every_option, "cpu", 5)
    ranks(3).run(natively, cases.every_option, "cpu", 2)
    ranks(2).run(natively, cases.nothing_counted, "cpu")
    ranks(2).run(natively, cases.bad_label, 4)
    ranks(3).run(natively, cases.in_a_subgroup)
    assert ranks(2).run(natively, cases.count_collectives, "cpu") == [(1, 0)] * 2
