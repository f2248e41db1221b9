"""The options that give a command its inputs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from ..core._errors import ExportError
from ..report import TensorSpec
from ._options import numbers

if TYPE_CHECKING:
    from ..load._samples import Data

_PerChannel = Annotated[
    str | None, Option(metavar="R,G,B", help="Of pictures, for pixels from 0 to 1.")
]


@dataclass
class DataOptions:
    data: Annotated[
        Path | None,
        Option(metavar="PATH", help="A folder of pictures, or .npy, .npz, .pt or .safetensors."),
    ] = None
    mean: _PerChannel = None
    std: _PerChannel = None
    resize: Annotated[
        int | None,
        Option(metavar="PIXELS", help="A picture's short side before its centre is cut out."),
    ] = None
    interpolation: Annotated[
        Literal["bilinear", "bicubic", "nearest"] | None, Option(help="How pictures are resized.")
    ] = None

    def real(self) -> "Data | None":
        if (self.mean, self.std, self.resize, self.interpolation) == (None,) * 4:
            if self.data is None or self.data.expanduser().is_dir():
                return self.data
            from ..load._columns import check_data_file

            check_data_file(self.data)
            return self.data
        if self.data is None or not self.data.expanduser().is_dir():
            raise ExportError(
                "--mean, --std, --resize and --interpolation need a folder in --data."
            )
        from ..load._images import ImageFolder

        means, deviations = numbers("--mean", self.mean, float), numbers("--std", self.std, float)
        return ImageFolder(self.data, None, means, deviations, self.resize, self.interpolation)


@dataclass
class InputOptions(DataOptions):
    """For the commands that can also make random inputs."""

    shapes: Annotated[
        list[str] | None,
        Option("--input", metavar="[NAME=]SHAPE[:DTYPE]", help="Like 1x3x224x224. Repeats."),
    ] = None

    def specs(self) -> list[TensorSpec] | None:
        from ..load._inputs import check_size, parse_input

        specs = [parse_input(shape) for shape in self.shapes or ()]
        for spec in specs:
            check_size([int(size) for size in spec.shape])
        return specs or None

    def real_or_random(self) -> "Data | None":
        """With pictures, --input gives their size."""
        from ..load._samples import as_folder

        real, specs = self.real(), self.specs()
        if specs and len(specs[0].shape) == 4 and (folder := as_folder(real)):
            return replace(folder, size=(int(specs[0].shape[2]), int(specs[0].shape[3])))
        return real or specs
