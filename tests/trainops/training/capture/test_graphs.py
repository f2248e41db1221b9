import pytest
import torch

from trainops.training.capture._graphs import Pool


@pytest.mark.gpu
def test_no_replay_can_overtake_the_recording_stream():
    """torch resets the generator's offset there, which would repeat the first step's dropout."""
    pool = Pool(torch.device("cuda", 0))
    with pool.recording([]):
        pool.cut()
        torch.cuda._sleep(1 << 29)  # as on a busy GPU
        stream = torch.cuda.current_stream()
        pool.begin()
        pool.cut()
    assert stream.query()
