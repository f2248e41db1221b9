"""The `trainops` command. One file for each subcommand, which only parses and prints."""

import typer

from ._build import build
from ._doctor import doctor
from ._export import export
from ._fold import fold
from ._groups import with_groups
from ._profile import profile
from ._quantize import quantize
from ._verify import verify

app = typer.Typer(
    help="Export models to ONNX and TensorRT, and prove that they still compute the same thing.",
    epilog="Exit 0: done and verified. 1: parity failed or is inconclusive. 2: bad input.",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (export, fold, quantize, build, verify, profile, doctor):
    app.command()(with_groups(command))


def main() -> None:
    app(prog_name="trainops")
