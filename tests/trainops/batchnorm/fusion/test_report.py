"""What the user is told: the report, and the line in a traceback."""

import inspect
import traceback

import pytest
import torch
from torch import nn

from trainops import convert_sync_batchnorm, fused_layers, fusion_report

from .test_fusion import Custom, Residual, used_twice


def line_in(function, offset):
    return f"{inspect.getfile(function)}:{inspect.getsourcelines(function)[1] + offset}"


def report_of(model, x=None, **options):
    convert_sync_batchnorm(model, **{"fuse": True, **options})
    model(torch.randn(3, 4, 5, 5) if x is None else x)
    return fusion_report(model)


def test_it_tells_what_ran():
    model = convert_sync_batchnorm(Residual(), fuse=True)
    assert fused_layers(model)["bn1"] == "relu"
    assert set(fusion_report(model).layers.values()) == {("", "it has not run")}
    text = str(report_of(model))
    assert text.startswith("3 of 3 layers ran fused.") and "bn2         add+relu" in text


def test_a_refusal_has_its_reason_and_line():
    fused, reason = report_of(Custom(used_twice)).layers["bn"]
    assert not fused and reason == f"its output has several uses ({line_in(used_twice, 2)})"


def branches(m, x):
    z = m.bn(x)
    return z.relu() if z.sum() < 1e9 else z


def test_a_break_has_its_reason_and_line():
    report = report_of(Custom(branches))
    assert "branch" in report.breaks[""].lower() and line_in(branches, 2) in report.breaks[""]
    assert not report.layers["bn"].fused and report.breaks[""] in str(report)


def test_what_the_kernels_left_to_torch_is_not_called_fused():
    stem = nn.Sequential(nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2))
    fused, reason = report_of(stem, torch.randn(3, 8, 4, 4)).layers["1"]
    assert fused_layers(stem) == {"1": "conv+bn+relu+max_pool"}
    assert fused == "relu" and "convolution is folded only" in reason and "max_pool" in reason


def test_calls_that_are_not_traced_say_why():
    assert "fuse=True" in report_of(Residual(), fuse=False).layers["bn1"].reason
    with torch.inference_mode(False):
        model = Residual().eval()
    assert "on a CPU" in report_of(model).layers["bn1"].reason
    with torch.inference_mode():
        assert "inference mode" in report_of(model).layers["bn1"].reason


def test_a_counter_stops_the_tracing_and_says_so():
    model = Custom(lambda m, x: m.seen.append(1) or m.bn(x).relu() * len(m.seen))
    x = torch.randn(3, 4, 5, 5)
    first = convert_sync_batchnorm(model, fuse=True)(x)
    for step in range(2, 30):
        torch.testing.assert_close(model(x), first * step)
    assert "has changed 12 times" in fusion_report(model).breaks[""]


def wrong_shape(m, x):
    z = m.bn(x).relu()
    return z.view(7, -1)


def wrong_value(m, x):
    z = m.bn(x).relu()
    return z.index_select(0, (z.sum() + 9).long()[None])


@pytest.mark.parametrize("body", [wrong_shape, wrong_value])
def test_a_traceback_shows_the_users_line(body):
    model = convert_sync_batchnorm(Custom(body), fuse=True)
    with pytest.raises((RuntimeError, IndexError)) as raised:
        model(torch.randn(3, 4, 5, 5))
    text = "".join(traceback.format_exception(raised.value))
    assert inspect.getsource(body).splitlines()[-1].strip() in text and "_dynamo.exc" not in text
    assert model.bn.num_batches_tracked == 1 and fusion_report(model).breaks == {}


def test_an_error_inside_no_grad_leaves_gradients_on():
    model = convert_sync_batchnorm(Custom(torch.no_grad()(wrong_value)), fuse=True)
    with pytest.raises(IndexError):
        model(torch.randn(3, 4, 5, 5))
    assert torch.is_grad_enabled()
