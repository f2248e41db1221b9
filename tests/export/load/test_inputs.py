import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from trainops_export import ExportError, TensorSpec
from trainops_export.load._inputs import parse_input, random_inputs
from trainops_export.load._samples import open_samples

SPECS = [TensorSpec("image", "float32", ["batch", 3, 2]), TensorSpec("ids", "int64", ["batch", 4])]
IMAGE, IDS = torch.arange(30.0).view(5, 3, 2), torch.arange(20).view(5, 4)


def matched(data, specs):
    (batch,) = open_samples(data, specs).batches()
    return batch.inputs


@pytest.mark.parametrize(
    "text",
    [
        "1x3x224x224",
        "1X3X224X224",
        "1,3,224,224",
        "[1, 3, 224, 224]",
        "(1, 3, 224, 224,)",
        " 1 3 224 224 ",
        "1 \u00d7 3 \u00d7 224 \u00d7 224",
        "torch.Size([1, 3, 224, 224])",
        "1x3x224x224:FP32",
    ],
)
def test_shapes_as_people_type_them(text):
    assert parse_input(text) == TensorSpec("", "float32", [1, 3, 224, 224])


@pytest.mark.parametrize("text", ["ids=2x8:int64", "ids:2x8:long", "ids = [2, 8] : torch.int64"])
def test_a_name_and_a_type(text):
    assert parse_input(text) == TensorSpec("ids", "int64", [2, 8])


@pytest.mark.parametrize(
    "text", ["", "1x0x3", "-1x3", "1xx3", "1.5x3", "Nx3", "1x3:complex", "a=b=1"]
)
def test_other_texts_are_refused(text):
    with pytest.raises(ExportError, match="input"):
        parse_input(text)


def test_an_absurd_size_is_refused_before_any_memory_is_taken():
    with pytest.raises(ExportError, match="limit"):
        random_inputs([parse_input("1000000x3x224000x224000")])


WRITERS = {
    "named.npz": lambda path: np.savez(path, ids=IDS.int(), labels=[1], image=IMAGE.double()),
    "ordered.npz": lambda path: np.savez_compressed(path, IMAGE, IDS),
    "named.pt": lambda path: torch.save({"ids": IDS, "image": IMAGE.half()}, path),
    "ordered.pt": lambda path: torch.save((IMAGE, IDS), path),
    "named.safetensors": lambda path: save_file({"image": IMAGE, "ids": IDS}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_data_files(tmp_path, name):
    WRITERS[name](tmp_path / name)
    torch.testing.assert_close(matched(tmp_path / name, SPECS), {"image": IMAGE, "ids": IDS})


def test_one_big_endian_sample_without_its_batch_axis(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(IMAGE[0].numpy().astype(">f8")))
    torch.testing.assert_close(matched(tmp_path / "x.npy", SPECS[:1]), {"image": IMAGE[:1]})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": IMAGE, "y": IDS}, "holds x, y, but the model's inputs are named image, ids"),
        (IMAGE, "takes 2 inputs"),
        ((IMAGE.mT, IDS), r"shape \[5, 2, 3\] does not fit image"),
        ((IMAGE.byte(), IDS), "type uint8 does not fit image"),
        ((IMAGE[:0], IDS), "empty"),
        ((IMAGE / 0, IDS), "NaN"),
    ],
)
def test_data_that_does_not_fit(data, message):
    with pytest.raises(ExportError, match=message):
        matched(data, SPECS)


def test_pickled_arrays_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}], object))
    with pytest.raises(ExportError, match="plain arrays"):
        matched(tmp_path / "x.npy", SPECS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
def test_a_file_is_read_a_sample_at_a_time_and_again(tmp_path, name):
    x = np.random.default_rng(0).normal(size=(64, 50_000)).astype(np.float32)
    save = {"x.npy": np.save, "x.npz": np.savez}.get(name)
    save(tmp_path / name, x) if save else save_file({"x": torch.from_numpy(x)}, tmp_path / name)
    tracemalloc.start()
    samples = open_samples(tmp_path / name, [TensorSpec("x", "float32", ["batch", 50_000])])
    sums = [sum(b.inputs["x"].double().sum().item() for b in samples.batches()) for _ in range(2)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sums == pytest.approx([x.sum(dtype=np.float64)] * 2) and peak < x.nbytes * 0.4


def test_labels_beside_the_inputs(tmp_path):
    np.savez(tmp_path / "x.npz", pictures=IMAGE, labels=[4, 3, 2, 1, 0])
    (batch,) = open_samples(tmp_path / "x.npz", SPECS[:1]).batches()
    assert torch.equal(batch.inputs["image"], IMAGE) and batch.labels.tolist() == [4, 3, 2, 1, 0]
