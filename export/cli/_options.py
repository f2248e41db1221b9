"""The arguments that several commands share."""

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..core._errors import ExportError
from ..core._progress import step

if TYPE_CHECKING:
    from ..load._inputs import Inputs
    from ..load._torch_model import Model

ModelSpec = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="file.py:factory, package.module:factory, timm:NAME, torchvision:NAME or FILE.pt2.",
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
    bool, Option("--allow-pickle", help="Load a checkpoint that can run any code.")
]
Shapes = Annotated[
    list[str] | None,
    Option("--input", metavar="[NAME=]SHAPE[:DTYPE]", help="Like 1x3x224x224. Repeats."),
]
Data = Annotated[
    Path | None, Option(metavar="FILE", help="Real inputs: .npy, .npz, .pt or .safetensors.")
]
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
) -> tuple["Model", list[str]]:
    """The model with its weights, and notes on loading them."""
    if not weights and (ema or key is not None):
        raise ExportError("--ema and --weights-key choose within a checkpoint. Add --weights.")
    with step("Loading the model"):
        import torch

        from ..load._checkpoint import load_weights
        from ..load._model import load_model

        torch.manual_seed(0)  # export and verify must build the same model
        model = load_model(spec, dict(map(_argument, arguments or ())), pretrained=not weights)
        if not weights:
            return model, []
        target = model if isinstance(model, torch.nn.Module) else model.module()
        return model, load_weights(target, weights, ema=ema, key=key, allow_pickle=allow_pickle)


def example_from(shapes: list[str] | None) -> "Inputs | None":
    from ..load._inputs import parse_input, random_example

    return random_example([parse_input(shape) for shape in shapes]) if shapes else None


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier():
        raise ExportError(f"Write a factory argument like num_classes=10, not {text!r}.")
    try:  # "false" as a string would be true
        return name, ast.literal_eval(value.title() if value.lower() in _WORDS else value)
    except (ValueError, SyntaxError):
        return name, value


_WORDS = ("true", "false", "none")
