"""The arguments that several commands share."""

import ast
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from ..core._errors import ExportError
from ..core._progress import step
from ..engine._record import record_path
from ..report import TensorSpec

if TYPE_CHECKING:
    from ..load._samples import Data as AnyData
    from ..load._torch_model import Model

ModelSpec = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="file.py:factory, package.module:factory, timm:NAME, torchvision:NAME, hf:NAME, "
        "FILE.pt2 or a pickled model.",
    ),
]
FactoryArguments = Annotated[
    list[str] | None,
    Option("--arg", metavar="NAME=VALUE", help="An argument for the factory. Repeats."),
]
Weights = Annotated[
    list[Path] | None,
    Option(
        metavar="PATH",
        help="A checkpoint, or a distributed checkpoint's folder. Repeat it for each rank.",
    ),
]
Ema = Annotated[bool, Option("--ema", help="Take the checkpoint's averaged weights.")]
WeightsKey = Annotated[
    str | None, Option(metavar="KEY", help="Which of several sets of weights to take.")
]
AllowPickle = Annotated[
    bool, Option("--allow-pickle", help="Load a checkpoint or model that can run any code.")
]
Shapes = Annotated[
    list[str] | None,
    Option("--input", metavar="[NAME=]SHAPE[:DTYPE]", help="Like 1x3x224x224. Repeats."),
]
Data = Annotated[
    Path | None,
    Option(metavar="PATH", help="A folder of pictures, or .npy, .npz, .pt or .safetensors."),
]
Mean = Annotated[str | None, Option(metavar="R,G,B", help="Of pictures, for pixels from 0 to 1.")]
Std = Annotated[str | None, Option(metavar="R,G,B", help="Of pictures, for pixels from 0 to 1.")]
Resize = Annotated[
    int | None,
    Option(metavar="PIXELS", help="A picture's short side before its centre is cut out."),
]
Interpolation = Annotated[
    Literal["bilinear", "bicubic", "nearest"] | None, Option(help="How pictures are resized.")
]
SkipKeys = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Entries of the checkpoint to leave out, like head. Repeats."),
]
Triton = Annotated[Path | None, Option(metavar="DIR", help="Also write a Triton model repository.")]
Tolerance = Annotated[
    float | None, Option(help="The largest error allowed in an output, over its largest value.")
]
Verify = Annotated[bool, Option("--verify/--no-verify", help="Check parity before writing.")]
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]
Reports = Annotated[
    list[Path] | None,
    Option("--report", metavar="FILE", help="Save the report as .json or .html. Repeats."),
]


def model_from(
    spec: str,
    arguments: list[str] | None,
    weights: list[Path] | None,
    ema: bool,
    key: str | None,
    allow_pickle: bool,
    skip: list[str] | None,
) -> tuple["Model", list[str]]:
    """The model with its weights, and notes on loading them."""
    is_pickle = Path(spec).expanduser().is_file() and not spec.lower().endswith(".pt2")
    if not weights and (skip or (not is_pickle and (ema or key is not None))):
        raise ExportError(
            "--ema, --weights-key and --skip-keys choose within a checkpoint. Add --weights."
        )
    with step("Loading the model"):
        import torch

        from ..load._checkpoint import load_weights
        from ..load._model import load_model

        torch.manual_seed(0)  # export and verify must build the same model
        choice: dict[str, Any] = {"ema": ema, "key": key}
        model = load_model(
            spec,
            dict(map(_argument, arguments or ())),
            pretrained=not weights,
            allow_pickle=allow_pickle,
            **({} if weights else choice),
        )
        if not weights:
            return model, []
        return model, load_weights(
            model, weights, allow_pickle=allow_pickle, skip=skip or (), **choice
        )


def model_files(spec: str) -> list[str]:
    """The files and folders that MODEL may name, found without running any of them."""
    source, _, name = spec.rpartition(":")
    module = source.replace(".", "/")
    packaged = (
        f"{folder}/{module}{end}" for folder in (".", *sys.path) for end in (".py", "/__init__.py")
    )
    return [spec, name] if source == "hf" else [spec, source or spec, *packaged]


def record_of(engine: Path | None) -> Path | None:
    return record_path(engine) if engine and engine.name else None


def shapes_from(shapes: list[str] | None) -> list[TensorSpec] | None:
    from ..load._inputs import check_size, parse_input

    specs = [parse_input(shape) for shape in shapes or ()]
    for spec in specs:
        check_size([int(size) for size in spec.shape])
    return specs or None


def data_from(
    data: Path | None,
    mean: str | None,
    std: str | None,
    resize: int | None = None,
    interpolation: str | None = None,
) -> "AnyData | None":
    if (mean, std, resize, interpolation) == (None,) * 4:
        return data
    if data is None or not data.is_dir():
        raise ExportError("--mean, --std, --resize and --interpolation need a folder in --data.")
    from ..load._images import ImageFolder

    means, deviations = numbers("--mean", mean, float), numbers("--std", std, float)
    return ImageFolder(data, None, means, deviations, resize, interpolation)


def numbers(flag: str, text: str | None, kind: Callable[[str], Any]) -> list[Any] | None:
    if text is None:
        return None
    try:
        return [kind(part) for part in text.strip("[]() ").replace(",", " ").split() or [""]]
    except ValueError:
        raise ExportError(f"{flag} takes numbers with commas between, not {text!r}.") from None


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier():
        raise ExportError(f"Write a factory argument like num_classes=10, not {text!r}.")
    try:  # "false" as a string would be true
        return name, ast.literal_eval(value.title() if value.lower() in _WORDS else value)
    except (ValueError, SyntaxError):
        return name, value


_WORDS = ("true", "false", "none")
