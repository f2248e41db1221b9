import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from trainops import convert_sync_batchnorm, recompute_statistics

from .reference import assert_near, randomise


def make_model():
    layers = [nn.Dropout(), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 4), nn.BatchNorm1d(4)]
    return randomise(nn.Sequential(*layers))


def _recompute(device, sizes_by_rank):
    plain = make_model().to(device, torch.float64)
    model = convert_sync_batchnorm(copy.deepcopy(plain).float(), fuse=True)
    # Means that drift, so that averaging the batches' variances would be far off.
    data = [[torch.randn(n, 3) + n for n in sizes] for sizes in sizes_by_rank]
    mine = data[dist.get_rank() if len(data) > 1 else 0]
    recompute_statistics(model, ((batch, "labels") for batch in mine))

    steps = [
        torch.cat([batches[step] for batches in data if step < len(batches)]).to(device).double()
        for step in range(max(map(len, data)))
    ]
    for index, inputs in (1, steps), (4, [plain[1:4](batch) for batch in steps]):
        assert_near(model[index].running_mean, torch.cat(inputs).mean(0))
        assert_near(model[index].running_var, torch.cat(inputs).var(0))
    assert all(module.training for module in model.modules())
    return [buffer.tolist() for buffer in model.buffers()]


def test_pools_every_value_once(device):
    _recompute(device, [[8, 3, 20]])


def test_ranks_with_different_numbers_of_batches(ranks_on_device, device):
    first, second = ranks_on_device(2).run(_recompute, device, [[8, 3, 20], [5]])
    assert first == second


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "at least one batch"),
        ([torch.randn(4, 3), torch.full((4, 3), torch.nan)], "'1' is not finite"),
    ],
)
def test_an_error_leaves_the_model_unchanged(batches, message):
    model = make_model()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        recompute_statistics(model, batches)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model[1]._forward_pre_hooks
