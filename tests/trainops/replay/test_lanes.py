import numpy as np
import pytest
import torch

from trainops.replay._lanes import CudaLane

pytestmark = pytest.mark.gpu


@pytest.fixture
def lane():
    torch.cuda.init()  # as a model's tensors have done
    return CudaLane(torch.device("cuda", 0))


def test_no_replay_can_overtake_the_recording_stream(lane):
    """torch resets the generator's offset there, which would repeat the first step's dropout."""
    with torch.cuda.stream(lane._stream):
        torch.cuda._sleep(1 << 29)  # as on a busy GPU
    with lane.capturing():
        assert lane.cut() is None
    torch.cuda.current_stream().synchronize()
    assert lane._stream.query()


def test_the_gpu_works_after_a_capture_that_cuda_ends(lane):
    with pytest.raises(RuntimeError), lane.capturing():
        torch.cuda.current_stream().query()
    assert torch.rand(2, device="cuda").isfinite().all()
    x = torch.zeros((), device="cuda")
    with lane.capturing():
        x.add_(1)
        replay = lane.cut()
    replay(), replay()
    assert x == 2


def digest_in_numpy(tensor):
    data = tensor.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    words = np.pad(data.numpy(), (0, -len(data) % 8)).view(np.uint64)
    words = words + np.arange(1, len(words) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    return int(words.view(np.int64).sum())


def tensors_of_every_kind(device):
    """More than one launch takes: empty, unaligned, with gaps, and ending around a block's end."""
    torch.manual_seed(0)
    data = torch.randint(256, (200_000,), dtype=torch.uint8, device=device)
    sizes = 0, 1, 7, 8, 9, 0, 0, 2047, 2048, 65_535, 65_536, 65_537, 131_080, 0
    floats = torch.randn(6, 10, device=device)
    return [
        *(data[start : start + size] for start in range(10) for size in sizes),
        *(floats, floats[:, ::2], floats[0].expand(3, -1), floats[0, 1], floats.bfloat16()[1]),
    ]


@pytest.mark.sanitize
def test_digests(lane):
    tensors = tensors_of_every_kind("cuda")
    found = lane.digests(tensors)
    assert found.tolist() == [digest_in_numpy(tensor) for tensor in tensors]


def test_a_recorded_digest_follows_its_tensor(lane):
    x = torch.randn(100_000, device="cuda")
    with lane.capturing():
        with lane.aside(x):
            found = lane.digests([x])
        replay = lane.cut()
    for _ in range(3):
        x.neg_()
        replay()
        assert found.item() == digest_in_numpy(x)
