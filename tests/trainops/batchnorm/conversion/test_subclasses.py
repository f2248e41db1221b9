import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, SplitBatchNorm2d
from torch import nn

from tests.trainops.batchnorm.reference import assert_same_step, with_reference
from trainops import SyncBN, convert_sync_batchnorm, revert_sync_batchnorm


class Activated(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.activation = nn.PReLU()  # the name of one of SyncBN's options

    def forward(self, x):
        return self.activation(super().forward(x))


class ChannelsLast(nn.SyncBatchNorm):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self.normalise(x.transpose(1, -1)).transpose(1, -1)

    def normalise(self, x):
        return super().forward(input=x)


class Doubled(Activated):
    def forward(self, x):
        return 2 * super().forward(x)


class Ghost(nn.BatchNorm2d):
    def forward(self, x):
        if not self.training:
            return super().forward(x)
        return torch.cat([F.batch_norm(part, None, None, training=True) for part in x.chunk(2)])


class Unbound(nn.BatchNorm2d):
    def forward(self, x):
        return nn.BatchNorm2d.forward(self, x)


class WithSync(Activated):
    def __init__(self, channels):
        super().__init__(channels)
        self.sync = "its own meaning"


class OnTimm(BatchNormAct2d):
    def forward(self, x):
        return 2 * super().forward(x)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("through", [lambda model: model, copy.deepcopy, pickled])
@pytest.mark.parametrize("kind", [Activated, ChannelsLast, Doubled, BatchNormAct2d])
def test_keeps_its_class_and_behaviour(kind, through):
    model, plain = with_reference(nn.Sequential(nn.Conv2d(3, 3, 1), kind(3), nn.ReLU()))
    model = through(convert_sync_batchnorm(model, fuse=True, fold="always"))
    assert isinstance(model[1], kind) and isinstance(model[1], SyncBN)
    assert_same_step(model, plain, torch.randn(4, 3, 3, 3))
    assert type(revert_sync_batchnorm(model)[1]) is kind
    assert_same_step(model, plain, torch.randn(4, 3, 3, 3))


def _on_ranks():
    for kind in Activated, ChannelsLast, Doubled:
        layer, plain = with_reference(kind(3))
        if kind is ChannelsLast:  # torch's would synchronise too
            plain = nn.Sequential(nn.BatchNorm2d(3).double())
            plain[0].load_state_dict(layer.state_dict())
            plain.forward = lambda x, norm=plain[0]: norm(x.transpose(1, -1)).transpose(1, -1)
        x, rank = torch.randn(6, 3, 3, 3, dtype=torch.float64), dist.get_rank()
        y = pickled(convert_sync_batchnorm(layer))(x.chunk(2)[rank])
        torch.testing.assert_close(y, plain(x).chunk(2)[rank])


def test_super_forward_is_synchronised(ranks):
    ranks(2).run(_on_ranks)


def test_a_subclass_that_holds_more_layers():
    model, plain = with_reference(SplitBatchNorm2d(3))
    assert isinstance(convert_sync_batchnorm(model, fuse=True).aux_bn[0], SyncBN)
    assert_same_step(model, plain, torch.randn(4, 3, 3, 3))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Ghost(3), "Ghost computes batch norm itself"),
        (Unbound(3), "Unbound computes batch norm itself"),
        (OnTimm(3), "OnTimm computes batch norm itself"),
        (WithSync(3), "its own sync"),
        (nn.LazyBatchNorm2d(), "one forward pass"),
    ],
)
def test_the_rest_is_refused_by_name_and_can_be_skipped(layer, message):
    model, kind = nn.Sequential(nn.BatchNorm2d(3), nn.Sequential(layer)), type(layer)
    with pytest.raises(TypeError, match=rf"'1.0'.*{message}.*skip=\['1.0'\]"):
        convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm2d
    for skip in ["1.0"], ["1"], "1.0", [kind]:
        convert_sync_batchnorm(model, fuse=True, skip=skip)
        assert isinstance(model[0], SyncBN) and type(layer) is kind
    with pytest.raises(ValueError, match="has no '2'"):
        convert_sync_batchnorm(model, skip=["2"])
