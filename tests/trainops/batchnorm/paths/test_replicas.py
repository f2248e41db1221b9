import gc
import time
import weakref
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from torch import nn

from tests.trainops.batchnorm.fusion.test_fusion import Residual
from tests.trainops.batchnorm.reference import (
    Case,
    assert_near,
    assert_same_step,
    cases,
    check,
    with_reference,
)
from trainops import SyncBN, convert_sync_batchnorm
from trainops.runtime import _extension


def apply_in_threads(functions, inputs):
    """torch's own parallel_apply. Without a GPU, it is spared choosing devices and streams."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            for name, result in [
                ("current_stream", nullcontext()),
                ("device_index", nullcontext()),
                ("is_available", True),
                ("current_accelerator", torch.device("cpu")),
            ]:
                stack.enter_context(patch.object(torch.accelerator, name, return_value=result))
        return nn.parallel.parallel_apply(functions, inputs, devices=[0] * len(inputs))


def in_threads(layer, count, call=nn.Module.__call__):
    """DataParallel's steps on one layer, since torch's own replicate() needs a GPU."""

    def run(*inputs):
        shares = list(zip(*(tensor.chunk(count) for tensor in inputs), strict=True))
        replicas = [layer._replicate_for_data_parallel() for _ in shares]
        for replica in replicas:
            vars(replica).update(layer._parameters)
            replica._buffers = {k: v if v is None else v.clone() for k, v in layer._buffers.items()}
        return torch.cat(apply_in_threads([partial(call, r) for r in replicas], shares))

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


def test_a_replica_that_raises_ends_the_others_and_the_next_step_works(device):
    layer = SyncBN(3, device=device)

    def refuse_negative(module, inputs):
        if inputs[0].min() < 0:
            raise KeyError("its own words")

    layer.register_forward_pre_hook(refuse_negative)
    x = torch.tensor([1.0, 2, 3, 4, 5, -1], device=device)[:, None].repeat(1, 3)
    with pytest.raises(KeyError, match="its own words"):
        WRAP[device](layer)(x)
    assert layer.num_batches_tracked == 0
    WRAP[device](layer)(x.abs())
    assert layer.num_batches_tracked == 1


def test_a_replica_that_skips_the_layer_is_an_error(monkeypatch):
    monkeypatch.setenv("TRAINOPS_REPLICA_TIMEOUT", "inf")
    run = in_threads(SyncBN(3), 2, lambda layer, x: layer(x) if x.min() > 0 else x)
    with pytest.raises(RuntimeError, match="must run the same layers"):
        run(torch.arange(12.0).view(4, 3))


@pytest.mark.slow
def test_a_slow_replica_is_waited_for_only_while_the_extension_builds(monkeypatch):
    monkeypatch.setenv("TRAINOPS_REPLICA_TIMEOUT", "0.2")

    def late(layer, x):
        time.sleep(0.6 * bool(x.min()))
        return layer(x)

    run, x = in_threads(SyncBN(3), 2, late), torch.arange(12.0).view(4, 3)
    with _extension._loading:
        assert_near(run(x), nn.functional.batch_norm(x.double(), None, None, training=True))
    with pytest.raises(RuntimeError, match="TRAINOPS_REPLICA_TIMEOUT"):
        run(x)


def test_nothing_outlives_a_step():
    layer = SyncBN(3)
    in_threads(layer, 2)(torch.randn(4, 3))
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None
