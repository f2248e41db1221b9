import itertools

import pytest
import torch
import torch.distributed as dist

from tests.trainops.loss import reference
from tests.trainops.loss.reference import exact, own_classes, own_rows, relative_error, run_on
from trainops import ArcFace, ShardedClassifier, SparseSGD

SANITIZED = pytest.mark.gpu, pytest.mark.sanitize


def sampled_step(device, batches, classes, rate):
    for kind, sparse in itertools.product(
        [{"bias": True}, {"margin": ArcFace(4.0)}], [False, True]
    ):
        options = {"sample_rate": rate, "sparse_grad": sparse, "label_smoothing": 0.1, **kind}
        head = ShardedClassifier(
            6, classes, max_workspace_bytes=3000, device=device, dtype=torch.float64, **options
        )
        torch.manual_seed(sparse)  # the ranks' generators drift apart as they sample
        features = exact(torch.randn(sum(batches), 6, device=device))
        target = torch.randint(classes, (sum(batches),), device=device)
        target[1] = -100
        own, mine = exact(features[own_rows(batches)]), own_classes(classes)
        loss = head(own, target[own_rows(batches)])
        loss.backward()
        assert all(parameter.grad.is_sparse == sparse for parameter in head.parameters())

        drawn = torch.zeros(classes, device=device)
        drawn[mine] = head.weight.grad.to_dense().any(1)
        positives = ((target.unique() >= mine.start) & (target.unique() < mine.stop)).sum()
        assert drawn.sum() == max(positives, -(-len(head.classes) * rate // 1))
        if dist.is_initialized():
            dist.all_reduce(drawn)
        assert drawn[target[target >= 0]].all()

        whole = [exact(parameter) for parameter in head.gather().parameters()]
        labels = (drawn.cumsum(0).long() - 1)[target.clamp(min=0)].where(target >= 0, -100)
        rows = (parameter[drawn > 0] for parameter in whole)
        logits = reference.head_logits(features, *rows, margin=head.margin, target=labels)
        expected = reference.cross_entropy(logits, labels, label_smoothing=0.1)
        expected.backward()
        assert relative_error(loss, expected) < 1e-10
        assert relative_error(own.grad, len(batches) * features.grad[own_rows(batches)]) < 1e-10
        for parameter, full in zip(head.parameters(), whole, strict=True):
            assert relative_error(parameter.grad.to_dense(), full.grad[mine]) < 1e-10


@pytest.mark.parametrize(
    ("batches", "classes", "rate"),
    [([8], 200, 0.25), ([3, 6], 201, 0.25), ([9, 0, 20], 48, 0.125), ([4, 4, 4], 2, 0.5)],
    ids=["alone", "uneven", "more positives than the rate allows", "empty shard"],
)
def test_a_step_equals_torch_on_the_drawn_classes(ranks_on_device, device, batches, classes, rate):
    run_on(ranks_on_device, len(batches), sampled_step, device, batches, classes, rate)


def test_negatives_are_drawn_evenly_and_evaluation_uses_every_class(device):
    head = ShardedClassifier(3, 20, sample_rate=0.25, device=device)
    features, target = torch.randn(1, 3, device=device), torch.tensor([7], device=device)
    counts = sum(
        torch.autograd.grad(head(features, target), head.weight)[0].any(1) for _ in range(190)
    ).tolist()
    assert counts.pop(7) == 190
    assert min(counts) > 18 and max(counts) < 64  # 40 expected, with a deviation of 5.6
    expected = reference.cross_entropy(features.double() @ head.weight.double().T, target)
    assert relative_error(head.eval()(features, target), expected) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=SANITIZED)])
@pytest.mark.parametrize(("width", "dtype"), [(3, torch.float64), (260, torch.float32)])
@pytest.mark.parametrize(("momentum", "decay"), [(0.0, 0.0), (0.0, 0.1), (0.9, 0.1)])
def test_sparse_sgd_is_torchs_sgd_on_the_steps_that_touch_a_row(
    device, width, dtype, momentum, decay
):
    options = {"lr": 0.1, "momentum": momentum, "weight_decay": decay}
    weight = torch.randn(4, width, device=device, dtype=dtype, requires_grad=True)
    rows = [exact(row.clone()) for row in weight]
    ours, theirs = SparseSGD([weight], **options), torch.optim.SGD(rows, **options)
    for touched in ([0, 2], [2, 1, 2], None, [0], [3] * 9):  # None: a dense step
        theirs.zero_grad()
        indices = torch.tensor(touched or range(4), device=device)
        values = torch.randn(len(indices), width, device=device, dtype=dtype)
        gradient = torch.sparse_coo_tensor(indices[None], values, (4, width), check_invariants=True)
        weight.grad = None
        weight.grad = gradient if touched else values
        for i in indices.tolist():
            rows[i].grad = gradient.double().to_dense()[i]
        stale = weight.square().sum()
        ours.step()
        theirs.step()
        torch.testing.assert_close(weight, torch.stack(rows).to(dtype))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
