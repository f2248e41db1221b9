"""The inputs that torch tests its own batch norms with, and the checks that it runs on them."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

from tests.ranks import Ranks
from trainops import SyncBN


def _hold_against(kind, device, training):
    from torch.testing._internal.common_modules import module_db

    (info,) = (info for info in module_db if info.module_cls is kind)
    samples = info.module_inputs_func(info, device, torch.float64, True, training)
    for sample in samples:
        made, (x,) = sample.constructor_input, sample.forward_input.args
        theirs, ours = (
            each(*made.args, **made.kwargs).to(x).train(training) for each in (kind, SyncBN)
        )
        ours.load_state_dict(theirs.state_dict())
        for layer in ours, copy.deepcopy(ours):
            own = copy.deepcopy(theirs)
            torch.testing.assert_close(layer(x), own(x), msg=sample.desc)
            if x.numel():  # torch counts an empty batch too
                torch.testing.assert_close(layer.state_dict(), own.state_dict(), msg=sample.desc)
        names = [name for name, _ in ours.named_parameters()]

        def run(x, *values, ours=ours, names=names):
            return functional_call(ours, dict(zip(names, values, strict=True)), x)

        for check in gradcheck, gradgradcheck:
            assert check(run, (x, *ours.parameters()), fast_mode=True), sample.desc
    return len(samples)


@pytest.mark.slow
def test_torchs_samples(device):
    pool = Ranks(1)  # importing torch's test helpers changes its global settings
    try:
        for kind in nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d:
            for training in True, False:
                assert pool.run(_hold_against, kind, device, training)[0] >= 6
    finally:
        pool.close()
