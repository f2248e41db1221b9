import pytest
import torch

from trainops.replay._lanes import CudaLane

pytestmark = pytest.mark.gpu


def test_no_replay_can_overtake_the_recording_stream():
    """torch resets the generator's offset there, which would repeat the first step's dropout."""
    lane = CudaLane(torch.device("cuda", 0))
    with torch.cuda.stream(lane._stream):
        torch.cuda._sleep(1 << 29)  # as on a busy GPU
    with lane.capturing():
        assert lane.cut() is None
    torch.cuda.current_stream().synchronize()
    assert lane._stream.query()


def test_the_gpu_works_after_a_capture_that_cuda_ends():
    lane = CudaLane(torch.device("cuda", 0))
    with pytest.raises(RuntimeError), lane.capturing():
        torch.cuda.current_stream().query()
    assert torch.rand(2, device="cuda").isfinite().all()
    x = torch.zeros((), device="cuda")
    with lane.capturing():
        x.add_(1)
        replay = lane.cut()
    replay(), replay()
    assert x == 2
