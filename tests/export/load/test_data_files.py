"""Data as people have it: other layouts, kinds of picture, and ways to store labels."""

import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from tests.export.engine.support import write_graph
from tests.export.load.test_images import PIXELS, STANDARD, folder, read
from trainops_export import ExportError
from trainops_export.cli import app

X, Y = np.random.default_rng(0).normal(size=(4, 3, 8, 8)).astype("f"), np.array([1, 0, 0, 1])
NAMES = np.array(list("abcd"))


def write(root, *places):
    for place in places:
        (root / place).mkdir(parents=True)
        Image.new("RGB", (8, 8), "red" if "val" in place else "blue").save(root / place / "0.png")
    return folder(root)


@pytest.mark.parametrize(
    ("places", "count", "classes"),
    [
        (["train/cat", "train/dog", "val/cat", "val/dog"], 2, ["cat", "dog"]),
        (["images/train2017", "images/val2017", "labels/val2017"], 1, []),
        (["val/images", "val/masks", "Test/images"], 1, []),
        (["val/rgb", "val/depth"], 1, []),
        (["val_a/x", "val_a/y", "val_b/x", "val_b/y"], 2, ["x", "y"]),
    ],
)
def test_splits_and_masks_are_no_classes(tmp_path, places, count, classes):
    x, samples = read(write(tmp_path, *places))
    red = STANDARD(Image.new("RGB", (8, 8), "red"))
    torch.testing.assert_close(x, torch.stack([red] * count))
    assert samples.classes == classes and "was read" in samples.notes[0]


def test_a_class_may_be_called_train_and_sites_are_no_classes(tmp_path):
    assert read(write(tmp_path / "a", "bus", "train", "mask"))[1].classes == [
        "bus",
        "mask",
        "train",
    ]
    samples = read(write(tmp_path / "b", "oslo/cat", "oslo/dog", "rome/cat", "rome/dog"))[1]
    assert samples.labels is None and "which are the classes" in samples.notes[0]


@pytest.mark.parametrize("name", ["a.avif", "a.gif", "a.jfif", "a.tga", "a.jp2"])
def test_whatever_pillow_opens(tmp_path, name):
    Image.fromarray(PIXELS).save(tmp_path / name)
    expected = STANDARD(Image.open(tmp_path / name).convert("RGB"))
    torch.testing.assert_close(read(folder(tmp_path))[0][0], expected)


def test_a_pgm_of_16_bits(tmp_path):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "a.pgm")
    expected = STANDARD(Image.fromarray(PIXELS[..., 0]).convert("RGB"))
    torch.testing.assert_close(read(folder(tmp_path))[0][0], expected)


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X, "Y": Y},
        {"images": X, "labels": Y, "filenames": NAMES, "index": np.arange(4)},
        {"x": X, "y": Y > 0, "paths": NAMES.astype(object)},
        {"x": X, "y": np.eye(2)[Y]},
    ],
)
def test_labels_in_an_archive(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    x, samples = read(tmp_path / "a.npz")
    assert np.array_equal(x, X) and np.array_equal(samples.labels, Y)


def test_labels_in_a_list_and_labels_that_cannot_serve():
    assert np.array_equal(read({"x": X, "labels": Y.tolist()})[1].labels, Y)
    for labels in NAMES, Y / 2, np.ones((4, 3)), Y[:3]:
        samples = read({"x": X, "labels": labels})[1]
        assert samples.labels is None and "'labels' holds neither" in samples.notes[0]


def test_a_small_file_that_would_expand_is_refused(tmp_path):
    Image.new("1", (2_000_000, 1)).save(tmp_path / "thin.png")
    with pytest.raises(ExportError, match="when its short side is resized"):
        read(folder(tmp_path))
    torch.save(torch.zeros(1).expand(2, 3, 99_999, 99_999), tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2, 3, 99_999, 99_999)}
        np.lib.format.write_array_header_1_0(file, header)
    for name in "a.pt", "a.npz":
        with pytest.raises(ExportError, match="the limit is"):
            read(tmp_path / name, size="side")


@pytest.mark.parametrize("name", ["data.yaml", "instances.json", "val.txt", "cat.jpg"])
def test_a_file_that_holds_no_arrays_is_refused_before_the_model_loads(tmp_path, name):
    (tmp_path / name).write_text("path: images")
    line = f"export absent.py:net --data {tmp_path / name} -o {tmp_path}/m.onnx"
    assert "the folder that holds the pictures" in CliRunner().invoke(app, line).stderr


def test_input_gives_pictures_their_size_for_a_dynamic_file(tmp_path):
    text = "(float[n, 3, h, w] x) => (float[n, 3, h, w] y) {y = Tanh(x)}"
    path = write_graph(tmp_path / "m.onnx", text)
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    line = f"verify torch.nn:Tanh {path} --data {tmp_path} --input 1x3x6x10 --mean 0 --std 1"
    result = CliRunner().invoke(app, line)
    assert result.exit_code == 0 and "6x10" in result.stdout
