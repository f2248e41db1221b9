import numpy as np
import pytest
import torch

from trainops_export import ExportError, TensorSpec
from trainops_export.runtimes.tensorrt._engine import filled_part
from trainops_export.runtimes.tensorrt._feeds import prepare_feeds

VALUES = np.arange(6).reshape(2, 3)


def prepare(given, dtype="float32"):
    return prepare_feeds([given], {}, [TensorSpec("x", dtype, ["n", 3])], {"n": [2, 2, 4]})["x"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32"])
@pytest.mark.parametrize(
    "given",
    [
        torch.tensor(VALUES.T.copy(), dtype=torch.float32).T,
        torch.tensor(VALUES, dtype=torch.float64, requires_grad=True),
        np.asfortranarray(VALUES),
        VALUES[::-1].copy()[::-1],
        np.broadcast_to(VALUES.astype(">f4"), (2, 3)),
        VALUES.astype(np.uint8),
        VALUES.tolist(),
    ],
    ids=["permuted", "float64", "fortran", "reversed", "big-endian", "uint8", "list"],
)
def test_memory_holds_the_same_values_in_the_engines_type_and_order(given, dtype):
    tensor = prepare(given, dtype)
    assert tensor.dtype == getattr(torch, dtype)
    assert tensor.as_strided((6,), (1,)).tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("given", "dtype", "message"),
    [
        (VALUES.T, "float32", r"shape \[3, 2\].*\[2, 3\] to \[4, 3\]"),
        (VALUES[:1], "float32", "shape"),
        (np.zeros((5, 3)), "float32", "shape"),
        (VALUES[..., None], "float32", "shape"),
        (VALUES + 0.5, "int64", "do not fit"),
        (VALUES + 2**40, "int32", "do not fit"),
        (VALUES * 1e5, "float16", "do not fit"),
        ("cat.png", "float32", "not an array of numbers"),
    ],
)
def test_what_would_be_misread_is_refused(given, dtype, message):
    with pytest.raises(ExportError, match=message):
        prepare(given, dtype)


@pytest.mark.parametrize(("in_order", "by_name"), [([], {}), ([], {"y": 1}), ([1], {"x": 1})])
def test_each_input_is_needed_once(in_order, by_name):
    with pytest.raises(ExportError, match=r"one value for each of \['x'\]"):
        prepare_feeds(in_order, by_name, [TensorSpec("x", "int64", [])], {})


@pytest.mark.gpu
def test_a_view_on_the_gpu_becomes_aligned():
    view = torch.arange(-1.0, 6, device="cuda")[1:].view(2, 3)
    assert prepare(view).data_ptr() % 256 == 0
    assert torch.equal(prepare(view), view)


def test_a_column_of_one_sample_and_an_inference_tensor_become_plain():
    spec = [TensorSpec("x", "float32", ["n"])]
    with torch.inference_mode():
        made_in_inference = torch.tensor([1.0])
    for given in torch.arange(4.0).view(1, 4)[:, 1], made_in_inference:
        tensor = prepare_feeds([given], {}, spec, {"n": [1, 1, 4]})["x"]
        assert (tensor.stride(), tensor.tolist(), tensor.is_inference()) == ((1,), [1.0], False)


def test_an_output_is_cut_from_a_larger_buffer():
    common = pytest.importorskip("polygraphy.common")
    values = torch.arange(10.0)
    output = common.FormattedArray(values.view(torch.uint8), (2, 3))
    assert torch.equal(filled_part(output, torch.float32), values[:6].view(2, 3))
