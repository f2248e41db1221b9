"""What the release's manual showed is still there: more may come, but nothing may go or move."""

import json
from pathlib import Path

import pytest

from tests.released import interface
from trainops_export.cli import app

HERE = Path(__file__).parent
# Each has its upgrade step in CHANGELOG.md.
CHANGED = {
    "trainops.capture_module": ["max_graphs"],
    "trainops.capture_step": ["max_graphs"],
    "trainops.load_checkpoint": ["weights_only"],
}


def stored(name, release="v2"):
    return json.loads((HERE / release / f"{name}.json").read_text())


def broken_calls(released, present):
    """The parameters through which a call that worked would now fail or mean something else."""

    def by_position(parameters):
        return [name for name, kind, _ in parameters if "POSITIONAL" in kind]

    before, now = by_position(released), by_position(present)
    broken = [name for index, name in enumerate(before) if now[index : index + 1] != [name]]
    known = {name: (kind, default) for name, kind, default in present}
    for name, kind, default in released:
        kind_now, default_now = known.pop(name, (None, None))
        widened = kind_now == "POSITIONAL_OR_KEYWORD" and not kind.startswith("VAR")
        if not (kind_now == kind or widened) or default not in (None, default_now):
            broken.append(name)
    required = (n for n, (kind, default) in known.items() if not default and "VAR" not in kind)
    return sorted({*broken, *required})


def test_signatures():
    released, present = stored("signatures"), interface.signatures()
    assert released.keys() - present.keys() == set()
    broken = {
        name: broken_calls(parameters, present[name])
        for name, parameters in released.items()
        if parameters is not None
    }
    assert {name: parameters for name, parameters in broken.items() if parameters} == CHANGED


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda a, d=0, b=1, *, c=2: 0, ["b"]),
        (lambda a, b=5, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, b=1: 0, ["c"]),
        (lambda a, b=1, *, c=2, d: 0, ["d"]),
    ],
)
def test_the_comparison_sees_each_kind_of_break(function, broken):
    released = interface._parameters(lambda a, b=1, *, c=2: 0)
    assert broken_calls(released, interface._parameters(function)) == broken


def test_command_line_flags():
    present = interface.flags(app)
    for command, released in stored("flags").items():
        for flag, (takes_value, repeats, required, default) in released.items():
            now = present[command].pop(flag)
            assert now[0] == takes_value and now[1] >= repeats and now[2] <= required, flag
            assert required or now[3] == default, flag
        assert [flag for flag, (_, _, required, _) in present[command].items() if required] == []


def test_op_schemas():
    """A stored program names only ops of its forward."""
    name = "trainops::batch_norm"
    assert stored("schemas", "v1")[name] == interface.schemas()[name]
