import pickle

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from tests.trainops.batchnorm.reference import Case, assert_same_step, check, with_reference
from trainops import SyncBN, convert_sync_batchnorm, fused_layers, revert_sync_batchnorm


class WithOtherDefaults(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels, eps=1e-2, momentum=None)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (nn.BatchNorm1d, (5, 3)),
        (nn.BatchNorm3d, (2, 3, 2, 2, 2)),
        (nn.SyncBatchNorm, (2, 3, 4)),
        (WithOtherDefaults, (2, 3, 4, 4)),
        (BatchNormAct2d, (2, 3, 4, 4)),
        (lambda n: BatchNormAct2d(n, act_layer=nn.GELU), (2, 3, 4, 4)),
        (lambda n: BatchNormAct2d(n, drop_layer=nn.Dropout), (2, 3, 4, 4)),
        (lambda n: BatchNormAct2d(n, act_layer=nn.PReLU), (2, 3, 4, 4)),
    ],
)
def test_there_and_back_keeps_the_behaviour(make, shape, fuse):
    layer, plain = with_reference(make(3))
    assert isinstance(convert_sync_batchnorm(layer, fuse=fuse), SyncBN)
    assert isinstance(layer, type(plain)) and isinstance(layer, nn.SyncBatchNorm)
    assert isinstance(pickle.loads(pickle.dumps(layer)), type(plain))
    assert list(layer.state_dict()) == list(plain.state_dict())
    assert_same_step(layer, plain, torch.randn(shape))
    assert type(revert_sync_batchnorm(layer)) is type(plain)
    assert_same_step(layer, plain, torch.randn(shape))


def test_keeps_parameters_hooks_mode_and_sharing():
    layer, calls = nn.BatchNorm1d(3).eval().requires_grad_(False), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    tensors = [*layer.parameters(), *layer.buffers()]
    model = convert_sync_batchnorm(nn.Sequential(layer, layer))
    model(torch.randn(2, 3))
    assert model[0] is model[1] and not model[0].training and calls == [1, 1]
    assert all(
        a is b for a, b in zip(tensors, model[0].state_dict(keep_vars=True).values(), strict=True)
    )
    assert not model[0].weight.requires_grad and fused_layers(model) == {}


@pytest.mark.parametrize("mode", ["train", "eval", "global"])
def test_a_layer_built_by_hand_reverts_with_its_options(mode):
    case = Case((4, 3, 5), activation="leaky_relu", residual=True, mode=mode, fix_gamma=True)

    def reverted(layer):
        assert not isinstance(revert_sync_batchnorm(layer), SyncBN)
        return layer

    check(case, "cpu", wrap=reverted)
    check(case, "cpu", wrap=lambda layer: convert_sync_batchnorm(reverted(layer)))


def test_a_simple_layer_after_a_convolution_reverts_to_the_torch_class():
    model = revert_sync_batchnorm(nn.Sequential(nn.Conv2d(3, 3, 1), SyncBN(3)))
    assert type(model[1]) is nn.BatchNorm2d


def test_a_model_with_nothing_to_convert_is_named():
    with pytest.warns(UserWarning, match="Sequential has no batch norm"):
        convert_sync_batchnorm(nn.Sequential(nn.GroupNorm(1, 3)), fuse=True)
