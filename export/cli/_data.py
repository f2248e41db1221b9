"""The options that give a command its inputs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from ..core._errors import ExportError
from ..report import TensorSpec
from ._options import numbers

if TYPE_CHECKING:
    from ..load._images import ImageFolder
    from ..load._samples import Data

_PerChannel = Annotated[
    str | None, Option(metavar="R,G,B", help="Of pictures, for pixels from 0 to 1.")
]


@dataclass
class DataOptions:
    data: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help="A folder of pictures, a YOLO data.yaml, COCO's JSON, or a file of arrays.",
        ),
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
    fit: Annotated[
        Literal["crop", "stretch", "letterbox"] | None,
        Option(help="How a picture takes the input's proportions. Default: as the model declares."),
    ] = None

    def settings(self) -> "ImageFolder | None":
        """How to prepare pictures, if any flag says."""
        if (self.mean, self.std, self.resize, self.interpolation, self.fit) == (None,) * 5:
            return None
        from ..load._images import ImageFolder

        given = numbers("--mean", self.mean, float), numbers("--std", self.std, float)
        return ImageFolder("", None, *given, self.resize, self.interpolation, fit=self.fit)

    def real(self, preprocess: bool = False) -> "Data | None":
        """A file that cannot serve is refused here, before any work."""
        from ..load._columns import check_data_file
        from ..load._data_sets import is_description, list_data_set

        path, settings = self.data and self.data.expanduser(), self.settings()
        if path and is_description(path):
            list_data_set(path)
        elif not (path and path.is_dir()):
            if settings and (path or not preprocess):
                raise ExportError(
                    "--mean, --std, --resize, --interpolation and --fit need a folder in --data."
                )
            return path and check_data_file(path) and self.data
        return replace(settings, path=self.data) if settings and self.data else self.data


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
