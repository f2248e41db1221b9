import shlex

from typer.testing import CliRunner

from trainops_export.cli import app


def run_trainops(command):
    """What a command of the manual prints, on one line."""
    program, *arguments = shlex.split(command.replace("\\\n", ""))
    result = CliRunner().invoke(app, arguments)
    assert (program, result.exit_code) == ("trainops", 0), result.output
    return " ".join(result.stdout.split())
