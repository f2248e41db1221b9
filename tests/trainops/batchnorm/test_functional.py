import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from trainops import functional

from .reference import ACTIVATIONS, assert_near


def _step(device, activation, frozen, fix_gamma=False):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    options = {"activation": activation, "negative_slope": 0.2, "fix_gamma": fix_gamma, "eps": 1e-3}
    for shape in (5, 3), (7, 8, 4, 2), (3, 2, 6):
        x, dy = torch.randn(2, *shape, device=device)
        weight, bias, mean, var = torch.rand(4, shape[1], device=device) + 0.5
        x64, weight64, bias64 = (t.double().requires_grad_() for t in (x, weight, bias))
        mean64, var64 = mean.double(), var.double()
        scale = weight64 * 0 + 1 if fix_gamma else weight64
        z = F.batch_norm(x64, mean64, var64, scale, bias64, not frozen, 0.3, 1e-3)
        expected = ACTIVATIONS[activation](z)
        expected.backward(dy.double())

        x, dy = x.tensor_split(size)[rank], dy.tensor_split(size)[rank]
        if frozen:
            y = functional.batch_norm_forward_inference(x, weight, bias, mean, var, **options)
            used = mean, var
        else:
            y, *used = functional.batch_norm_forward_training(
                x, weight, bias, mean, var, momentum=0.3, **options
            )
            dims = [0, *range(2, len(shape))]
            assert_near(used[0], x64.mean(dims))
            assert_near(used[1], x64.var(dims, correction=0))
        dx, dweight, dbias = functional.batch_norm_backward(
            dy, x, weight, *used, bias=bias, use_global_stats=frozen, **options
        )
        if size > 1:
            dist.all_reduce(dweight), dist.all_reduce(dbias)
        assert_near(y, expected.tensor_split(size)[rank])
        assert_near(dx, x64.grad.tensor_split(size)[rank])
        pairs = (dweight, weight64.grad), (dbias, bias64.grad), (mean, mean64), (var, var64)
        for actual, wanted in pairs:
            assert_near(actual, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("frozen", "fix_gamma"), [(False, False), (False, True), (True, False)])
def test_matches_float64_torch(device, activation, frozen, fix_gamma):
    _step(device, activation, frozen, fix_gamma)


def test_two_ranks(ranks_on_device, device):
    ranks_on_device(2).run(_step, device, "relu", False)


def test_bad_input():
    x, three = torch.randn(4, 3), torch.ones(3)
    with pytest.raises(ValueError, match=r"weight must have shape \(3,\)"):
        functional.batch_norm_forward_training(x, torch.ones(4), None, None, None)
    with pytest.raises(ValueError, match="both running_mean and running_var"):
        functional.batch_norm_forward_training(x, None, None, three, None)
    with pytest.raises(ValueError, match="pass the forward's bias"):
        functional.batch_norm_backward(x, x, three, three, three, activation="relu")
