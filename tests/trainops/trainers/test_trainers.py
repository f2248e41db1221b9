import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from tests import manual
from tests.trainops.loss.reference import relative_error
from tests.trainops.trainers.networks import NETWORKS, pictures
from tests.trainops.trainers.task import CLIP, Model, make_backbone, make_optimizer, samples

pytestmark = pytest.mark.slow
WEIGHTS = {
    "lightning": "last.ckpt",
    "accelerate": "model.safetensors",
    "hugging_face": "checkpoint-2/model.safetensors",
}
TOLERANCES = {None: 1e-4, "bf16": 3e-2, "fp16": 5e-3}


def in_parent_of_ranks(*arguments):
    # Asking for a GPU in the usual way would spoil CUDA for the forks.
    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", HF_HUB_OFFLINE="1")
    importlib.import_module("tests.trainops.trainers.runs").launch(*arguments)


@pytest.fixture(scope="module")
def launch():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments: pool.submit(in_parent_of_ranks, *arguments).result(200)


def one_process(steps):
    """The weights at the start and after `steps`, from plain torch in float64."""
    torch.manual_seed(0)
    model = Model()
    model = nn.ModuleDict({"backbone": model.backbone, "head": model.head.gather()}).double()
    start = {key: value.clone() for key, value in model.state_dict().items()}
    optimizer, batch = make_optimizer(model), default_collate(samples())
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model["head"](model["backbone"](batch["x"].double()))
        F.cross_entropy(logits, batch["labels"]).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        optimizer.step()
    return start, model.state_dict()


def assert_trained(state, steps, half):
    start, expected = one_process(steps)
    moved = [
        torch.cat([(each[key].cpu() - start[key]).flatten() for key in state])
        for each in (state, expected)
    ]
    assert relative_error(*moved) < TOLERANCES[half]


def check(launch, trainer, folder, size, device, half, epochs, resume=None):
    launch("train", trainer, folder, size, device, half, epochs, resume)
    for rank in range(size):
        state = torch.load(folder / f"rank{rank}.pt")
        assert len(state) == 6
        assert_trained(state, epochs, half)


@pytest.mark.parametrize("trainer", WEIGHTS)
def test_equals_one_process_and_resumes_on_other_ranks_and_exports(launch, trainer, tmp_path):
    from trainops_export import load_weights

    check(launch, trainer, tmp_path / "two", 2, "cpu", None, 2)
    for size in 1, 3:
        check(launch, trainer, tmp_path / str(size), size, "cpu", None, 4, tmp_path / "two")
    load_weights(backbone := make_backbone(), tmp_path / "two" / WEIGHTS[trainer])
    assert_trained(backbone.state_dict(prefix="backbone."), 2, None)


@pytest.mark.parametrize("trainer", WEIGHTS)
def test_mixed_precision(launch, trainer, device, tmp_path):
    check(launch, trainer, tmp_path, 2, device, "fp16" if device == "cuda" else "bf16", 2)


@pytest.mark.parametrize("trainer", WEIGHTS)
def test_without_the_integration_it_stops_by_name(launch, trainer, tmp_path):
    launch("train_unaided", trainer, tmp_path, 2, "cpu")


def test_hugging_faces_default_scaling_gives_one_processs_step(launch, tmp_path):
    launch("default_scaling", "hugging_face", tmp_path, 2, "cpu")


@pytest.mark.parametrize("trainer", NETWORKS)
def test_the_releases_recipe_still_runs(launch, trainer, tmp_path):
    present, released = (
        manual.examples("docs/trainers.md", edition, "python")[[*NETWORKS].index(trainer)]
        for edition in ("present", "released")
    )
    if released == present:
        pytest.skip("it is today's")
    launch("recipe", trainer, tmp_path, 2, "cpu", "released")
    assert (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize("trainer", NETWORKS)
def test_a_syncbn_recipe_exports_what_one_process_trains(launch, trainer, tmp_path):
    import onnxruntime

    launch("recipe", trainer, tmp_path, 2, "cpu", "present")
    model, batch = NETWORKS[trainer]().double(), default_collate(pictures())
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), batch["pixel_values"]

    def logits():
        return getattr(output := model(x.double()), "logits", output)

    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(logits(), batch["labels"]).backward()
        optimizer.step()
    model.eval()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", None, ["CPUExecutionProvider"])
    (exported,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert relative_error(torch.from_numpy(exported), logits()) < 1e-4


def test_the_plugin_refuses_an_unknown_option_at_once():
    from trainops.trainers.lightning import SyncBNPlugin

    with pytest.raises(TypeError, match="fused"):
        SyncBNPlugin(fused=True)
