"""MODEL, and the options that choose its weights."""

import ast
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..core._errors import ExportError
from ..core._progress import step

if TYPE_CHECKING:
    from ..load._torch_model import Model

_WORDS = ("true", "false", "none")


@dataclass
class ModelOptions:
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="file.py:factory, package.module:factory, timm:NAME, torchvision:NAME, hf:NAME, "
            "FILE.pt2 or a pickled model. #PART after it names a part.",
        ),
    ]
    weights: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH",
            help="A checkpoint, or a distributed checkpoint's folder. Repeat it for each rank.",
        ),
    ] = None
    arguments: Annotated[
        list[str] | None,
        Option("--arg", metavar="NAME=VALUE", help="An argument for the factory. Repeats."),
    ] = None
    ema: Annotated[bool, Option("--ema", help="Take the checkpoint's averaged weights.")] = False
    weights_key: Annotated[
        str | None, Option(metavar="KEY", help="Which of several sets of weights to take.")
    ] = None
    allow_pickle: Annotated[
        bool, Option("--allow-pickle", help="Load a checkpoint or model that can run any code.")
    ] = False
    skip_keys: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN", help="Entries of the checkpoint to leave out, like head. Repeats."
        ),
    ] = None

    def load(self) -> tuple["Model", list[str]]:
        """The model with its weights, and notes on loading them."""
        from ..load._model import load_model, part_of, split_part

        (spec, part), chooses = split_part(self.model), self.ema or self.weights_key is not None
        is_pickle = Path(spec).expanduser().is_file() and not spec.lower().endswith(".pt2")
        if not self.weights and (self.skip_keys or (chooses and not is_pickle)):
            raise ExportError(
                "--ema, --weights-key and --skip-keys choose within a checkpoint. Add --weights."
            )
        with step("Loading the model"):
            import torch

            from ..load._checkpoint import load_weights

            torch.manual_seed(0)  # export and verify must build the same model
            arguments = dict(map(_argument, self.arguments or ()))
            consent: dict[str, Any] = {"allow_pickle": self.allow_pickle}
            choice: dict[str, Any] = consent | {"ema": self.ema, "key": self.weights_key}
            if not self.weights:
                return load_model(self.model, arguments, **choice), []
            model = load_model(spec, arguments, pretrained=False, **consent)
            notes = load_weights(model, self.weights, skip=self.skip_keys or (), **choice)
            return part_of(model, part) if part else model, notes

    def files(self) -> list[str | Path]:
        """The files and folders that these options may name, found without running any of them."""
        whole = self.model.rpartition("#")[0] or self.model
        source, _, name = whole.rpartition(":")
        module, ends = source.replace(".", "/"), (".py", "/__init__.py")
        packaged = (f"{folder}/{module}{end}" for folder in (".", *sys.path) for end in ends)
        named = [name] if source == "hf" else [source or whole, *packaged]
        return [self.model, whole, *named, *(self.weights or ())]


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier():
        raise ExportError(f"Write a factory argument like num_classes=10, not {text!r}.")
    try:  # "false" as a string would be true
        return name, ast.literal_eval(value.title() if value.lower() in _WORDS else value)
    except (ValueError, SyntaxError):
        return name, value
