import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from torch import nn

from tests.trainops.batchnorm.fusion.test_fusion import Residual
from tests.trainops.batchnorm.reference import Case, assert_same_step, cases, check, with_reference
from trainops import SyncBN, convert_sync_batchnorm


def in_threads(layer, count):
    """DataParallel's steps on one layer, since torch's own replicate() needs a GPU."""

    def run(*inputs):
        shares = list(zip(*(tensor.chunk(count) for tensor in inputs), strict=True))
        replicas = [layer._replicate_for_data_parallel() for _ in shares]
        for replica in replicas:
            vars(replica).update(layer._parameters)
            replica._buffers = {k: v if v is None else v.clone() for k, v in layer._buffers.items()}
        with ThreadPoolExecutor(count) as pool:
            return torch.cat(list(pool.map(lambda r, share: r(*share), replicas, shares)))

    return run


def data_parallel(module, count=3):
    return nn.DataParallel(module, [i % torch.cuda.device_count() for i in range(count)])


WRAP = {"cpu": lambda layer: in_threads(layer, 3), "cuda": data_parallel}


@given(case=cases())
@pytest.mark.slow
def test_replicas_match_one_batch_norm(case, device):
    check(case, device, wrap=WRAP[device])


def test_fewer_samples_than_devices(device):
    check(Case((2, 3)), device, wrap=WRAP[device])


@pytest.mark.gpu
def test_fused_model_over_steps_of_changing_size():
    model, plain = with_reference(nn.Sequential(Residual(), Residual()), "cuda")
    wrapped = data_parallel(convert_sync_batchnorm(model, fuse=True))
    for batch, training in (7, True), (2, False), (2, True), (1, True), (5, True):
        model.train(training), plain.train(training)
        assert_same_step(model, plain, torch.randn(batch, 4, 5, 5, device="cuda"), wrapped)


def test_a_replica_that_raises_ends_the_others_and_the_next_step_works(device, monkeypatch):
    layer = SyncBN(3, device=device)

    def refuse_negative(module, inputs):
        if inputs[0].min() < 0:
            raise KeyError

    layer.register_forward_pre_hook(refuse_negative)
    x = torch.tensor([1.0, 2, 3, 4, 5, -1], device=device)[:, None].repeat(1, 3)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="waited in vain"):
        patch.setenv("TRAINOPS_REPLICA_TIMEOUT", "0.3")
        WRAP[device](layer)(x)
    assert layer.num_batches_tracked == 0
    WRAP[device](layer)(x.abs())
    assert layer.num_batches_tracked == 1


def test_nothing_outlives_a_step():
    layer = SyncBN(3)
    in_threads(layer, 2)(torch.randn(4, 3))
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None
