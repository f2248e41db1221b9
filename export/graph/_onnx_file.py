"""Reads ONNX files with suspicion, and writes them as one file where they fit."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from ..core._errors import ExportError, explained
from ..core._files import PathLike, check_writable, existing_file

# Protobuf stops at 2 GiB. The rest is room for the graph itself.
SINGLE_FILE_LIMIT = 2**31 - 2**26
_SCRATCH_LIMIT = 2**25
_STORED_AS = "trainops.location"


def load_onnx(path: PathLike) -> ir.Model:
    """A whole, acyclic, sorted model. Its side files, which lie in its folder, are read lazily."""
    path = existing_file(path, "ONNX file")
    with explained(f"{path} is cut short or is not an ONNX file", "Export or copy it again."):
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not (proto.graph.output and proto.opset_import):
            raise ValueError("it has no outputs or no opset")
        model = ir.serde.deserialize_model(proto)
    for weight in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(weight.const_value, ir.ExternalTensor):
            weight.const_value = _past_links(weight.const_value, path)
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            tensor.base_dir = tensor.base_dir or _side_file(tensor, path)[0]
        elif isinstance(tensor, ir.serde.TensorProtoTensor):
            with explained(f"The tensor {tensor.name!r} in {path} is damaged"):
                onnx.checker.check_tensor(tensor.raw)
                if 0 < len(tensor.raw.raw_data) < tensor.nbytes:
                    raise ValueError("it holds fewer values than its shape says")
    for graph in model.graphs():
        for value in (*(value for node in graph for value in node.inputs), *graph.outputs):
            if value is not None and value.name and not _is_defined(value):
                raise ExportError(f"{path} is damaged: nothing computes {value.name!r}.")
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if value.shape is not None and any(map(_is_unknown, value.shape)):
                value.shape = ir.Shape([None if _is_unknown(n) else n for n in value.shape])
    try:
        model.graph.sort()
    except ValueError as error:
        raise ExportError(f"The graph in {path} has a cycle, so it cannot run.") from error
    return model


def save_onnx(model: ir.Model, path: Path, is_scratch: bool = False) -> None:
    """Weights go to PATH.data only if they must. Not atomic: write to a `staged` path.

    A scratch file's go there if they are large: it is then saved and loaded in half the time.
    """
    if weight_bytes(model) > (_SCRATCH_LIMIT if is_scratch else SINGLE_FILE_LIMIT):
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
    else:
        ir.save(ir.external_data.load_to_model(model), path, format="protobuf")


def side_files(model: ir.Model) -> dict[str, Path]:
    """By the name that the model knows each under."""
    external = (tensor for tensor in _tensors(model) if isinstance(tensor, ir.ExternalTensor))
    return {str(t.meta.get(_STORED_AS, t.location)): Path(t.path) for t in external}


def check_spares_source(model: ir.Model, source: Path, output: PathLike) -> None:
    """The output may replace `source`, which `model` came from, but never its weights alone."""
    output = check_writable(output)
    in_place = output.exists() and output.samefile(source)
    written = [output] if in_place else [output, output.with_name(f"{output.name}.data")]
    for path in (path for path in written if path.exists()):
        if any(path.samefile(weights) for weights in side_files(model).values()):
            raise ExportError(f"{path} holds the weights of {source}. Choose another output.")


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _tensors(model))


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.as_tensor()


def _is_unknown(size: int | ir.SymbolicDim) -> bool:
    """Some tools write -1 or "?" for every dynamic axis. Two such axes need not be equal."""
    return size < 0 if isinstance(size, int) else size.value in ("-1", "?", "None", "")


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


def _past_links(tensor: ir.ExternalTensor, path: Path) -> ir.ExternalTensor:
    """onnx_ir follows no link out of a folder, and Hugging Face's cache is made of those."""
    file = _side_file(tensor, path)[1]
    found = ir.ExternalTensor(
        file.name,
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name or "",
        base_dir=file.parent,
    )
    found.meta[_STORED_AS] = tensor.location
    return found


def _side_file(tensor: ir.ExternalTensor, path: Path) -> tuple[Path, Path]:
    """The folder that its name counts from, and the file. `path` may be a link to another."""
    folders = path.parent.resolve(), path.resolve().parent
    folder = folders[0] if (folders[0] / tensor.location).exists() else folders[1]
    side_file = (folder / tensor.location).resolve()
    if Path(tensor.location).is_absolute() or not any(map(side_file.is_relative_to, folders)):
        raise ExportError(
            f"{path} takes weights from {str(tensor.location)!r}, outside its own folder. "
            "Refused: keep a model and its side files together."
        )
    if not side_file.is_file():
        raise ExportError(
            f"{path} keeps its weights in {side_file}, which is missing. Copy both files together."
        )
    needed = math.ceil(tensor.size * tensor.dtype.itemsize)
    if (tensor.offset or 0) + needed > side_file.stat().st_size:
        raise ExportError(f"{side_file}, the weights of {path}, is cut short. Copy it again.")
    return folder, side_file
