import pytest
import torch

from tests.export.runtimes.test_onnxruntime_cuda import needs_provider
from trainops_export import ExportError, TensorSpec, load_report, profile
from trainops_export.timing._stopwatch import Call, timed

pytestmark = pytest.mark.slow


def test_layers_have_their_pytorch_names_and_the_report_a_plot(exported, tmp_path):
    report = profile(exported[0], batch=[1, 8], seconds=0.01, threads=1)
    (result,) = report.artifacts
    assert {"conv1", "conv2", "head"} <= {layer.name for layer in result.layers}
    assert sum(layer.share for layer in result.layers) == pytest.approx(1)
    for timing in result.timings:
        assert 0 < timing.median_ms <= timing.p99_ms and timing.upload_ms == 0
    report.save(tmp_path / "p.json")
    assert load_report(tmp_path / "p.json").to_dict() == report.to_dict()
    assert report.to_html().count("<rect") == 2 + len(result.layers)


def test_the_figures_leave_out_the_warm_up_and_keep_the_transfers_apart(monkeypatch):
    clock, costs = [0.0], iter([9.0] * 3 + [0.002] * 9 + [0.012])
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def spend(seconds):
        clock[0] += seconds

    call = Call(lambda: spend(0.001), lambda: spend(next(costs)), lambda: spend(0.0005))
    t = timed(call, 9, 1e-9, lambda fraction: None)
    assert (t.upload_ms, t.compute_ms, t.download_ms) == pytest.approx((1, 2, 0.5))
    assert (t.median_ms, t.p99_ms, t.samples_per_second) == pytest.approx((3.5, 12.6, 2000))


def test_what_cannot_be_timed_is_refused(pooling, exported):
    with pytest.raises(ExportError, match=r"no fixed size\. Give --input"):
        profile(pooling)
    assert profile(pooling, inputs=[TensorSpec("", "float32", [1, 3, 4, 4])], seconds=0.001)
    with pytest.raises(ExportError, match="limit"):
        profile(exported[0], batch=10**9)
    if not torch.cuda.is_available():
        with pytest.raises(ExportError, match="CUDA provider"):
            profile(exported[0], backend="onnxruntime-cuda")


@pytest.mark.gpu
@needs_provider
def test_on_the_cuda_provider_transfers_are_timed_apart(exported):
    report = profile(exported[0], backend="onnxruntime-cuda", batch=[1, 32], seconds=0.1)
    (result,) = report.artifacts
    assert all(t.upload_ms > 0 and t.compute_ms > 0 and t.download_ms > 0 for t in result.timings)
    assert {"conv1", "conv2"} <= {layer.name for layer in result.layers}
