import pytest
import torch
import torch.nn.functional as F

from trainops import ModelParallelCrossEntropy

from .reference import assert_rounded, exact

WIDTHS = [5, 0, 1030, 3]


def spread(tensor, device):
    """Parts along the classes, each on a GPU of its own as far as there are GPUs."""
    parts = tensor.split(WIDTHS, 1)
    if device == "cpu":
        return [part.clone() for part in parts]
    return [part.to(f"cuda:{i % torch.cuda.device_count()}") for i, part in enumerate(parts)]


LABELS = {
    "sparse": lambda onehots, target: tuple(part.to_sparse() for part in onehots),
    "dense": lambda onehots, target: onehots,
    "indices": lambda onehots, target: target,
    "copies": lambda onehots, target: [target.to(part.device) for part in onehots],
}


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("compute_loss", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_equals_torch(device, dtype, compute_loss, labels):
    logits, target = torch.randn(6, sum(WIDTHS)).to(dtype), torch.tensor([0, 4, 5, 700, 1034, 1037])
    whole = exact(logits)
    expected = F.cross_entropy(whole, target)
    (1024 * expected).backward()

    parts = [part.requires_grad_() for part in spread(logits, device)]
    onehots = spread(F.one_hot(target, sum(WIDTHS)).float(), device)
    loss = ModelParallelCrossEntropy()(
        compute_loss, dtype == torch.float16, LABELS[labels](onehots, target), *parts
    )
    (1024 * loss).backward()
    assert loss.dtype == torch.float32 and parts[0].grad.dtype == dtype
    assert_rounded(loss.cpu(), expected if compute_loss else torch.ones_like(expected))
    assert_rounded(torch.cat([part.grad.cpu() for part in parts], 1), whole.grad)


@pytest.mark.gpu
def test_parts_on_different_devices():
    logits, target = torch.randn(4, 6), torch.tensor([0, 2, 3, 5])
    whole = exact(logits)
    F.cross_entropy(whole, target).backward()
    parts = [logits[:, :3].cuda().requires_grad_(), logits[:, 3:].clone().requires_grad_()]
    ModelParallelCrossEntropy()(True, False, target, *parts).backward()
    assert_rounded(torch.cat([part.grad.cpu() for part in parts], 1), whole.grad)


@pytest.mark.parametrize("row", [[0, 0, 0, 0], [1, 0, 0, 1], [0.5, 0.5, 0, 0], [1, 0, 0.1, 0]])
def test_rows_that_are_not_one_hot_are_refused(row):
    onehots = [part.to_sparse() for part in torch.tensor([row]).chunk(2, 1)]
    with pytest.raises(RuntimeError, match="exactly one 1 in each row"):
        ModelParallelCrossEntropy()(True, False, onehots, torch.zeros(1, 2), torch.zeros(1, 2))


def test_mismatched_parts_are_refused():
    criterion, part = ModelParallelCrossEntropy(), torch.zeros(2, 3)
    with pytest.raises(ValueError, match="onehot_parts must have the logits' shapes"):
        criterion(True, False, [part.to_sparse()], part, part)
    with pytest.raises(ValueError, match="one batch"):
        criterion(True, False, torch.tensor([0, 1]), part, part[:1])
    with pytest.raises(RuntimeError, match="copies of the class indices"):
        criterion(True, False, [torch.tensor([0, 1]), torch.tensor([0, 2])], part, part)
