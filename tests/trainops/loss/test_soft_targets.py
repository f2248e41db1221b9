import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.trainops.loss.reference import exact, own_classes, run_on
from trainops import ShardedCrossEntropyLoss, sharded_cross_entropy


def equal_torch(device, classes):
    mine = own_classes(classes)
    weights = None, torch.rand(classes, device=device).double()
    for reduction, smoothing, weight in itertools.product(["mean", "none"], [0, 0.1], weights):
        options = {"reduction": reduction, "label_smoothing": smoothing, "weight": weight}
        logits = exact(300 * torch.randn(2, 3, classes, device=device) ** 3 / 100 + 1e3)
        labels = torch.randint(classes, (2, 3, 3), device=device)
        shares = torch.rand(2, 3, 3, device=device).double().softmax(2)
        dense = torch.zeros_like(logits).scatter_add_(2, labels, shares)
        expected = F.cross_entropy(logits.mT, dense.mT, **options)
        upstream = torch.rand_like(expected)
        expected.backward(upstream)
        loss = ShardedCrossEntropyLoss(classes, inplace_backward=bool(smoothing), **options)
        for target in (labels, shares), (dense,), (dense[..., mine],):
            own = exact(logits[..., mine])
            (got := loss(own.clone(), *target)).backward(upstream)
            assert_close((got, own.grad), (expected, logits.grad[..., mine]), rtol=0, atol=1e-10)


@pytest.mark.parametrize(("size", "classes"), [(1, 7), (2, 7), (3, 7), (3, 2)])
@pytest.mark.slow
def test_weighted_labels_and_probabilities_equal_torch(ranks_on_device, device, size, classes):
    run_on(ranks_on_device, size, equal_torch, device, classes)


def test_a_masked_class_without_probability_costs_nothing(device):
    logits = torch.tensor([[0.0, 1.0, -torch.inf]], device=device, requires_grad=True)
    dense = torch.tensor([[0.25, 0.75, 0.0]], device=device)
    expected = F.cross_entropy(logits[:, :2], dense[:, :2])
    labels = torch.arange(3, device=device)[None]
    for loss in (
        sharded_cross_entropy(logits, dense, 3),
        sharded_cross_entropy(logits, labels, 3, target_weight=dense),
    ):
        assert_close(loss, expected)
        gradients = [torch.autograd.grad(x, logits, retain_graph=True) for x in (loss, expected)]
        assert_close(*gradients)
