"""Writes docs/api.md from the public names and their docstrings."""

import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_TRAINERS = {
    "accelerate": ["Accelerator"],
    "lightning": ["ShardedHeadStrategy", "SyncBNPlugin"],
    "transformers": ["Trainer"],
    "ultralytics": ["attach"],
}
_MODULES = {
    "trainops": None,
    "trainops.functional": None,
    **{f"trainops.trainers.{name}": names for name, names in _TRAINERS.items()},
    "trainops_export": None,
    "trt_plugins": None,
}
_COMMON = "command", "versions"
_REPORTS = """### Reports

Each holds its `command` and the libraries' `versions`. Print it, or call `to_text`, `to_dict`,
`to_json`, `to_html` or `save(path)`. One that has a verdict has `.passed`. `help()` explains the
fields:"""
_HEAD = """# API reference

`make docs` writes this page from the docstrings. For a command, run `trainops COMMAND --help`.
"""


def _signature(name: str, target: Any) -> str:
    if inspect.isclass(target) and issubclass(target, Exception):
        return f"{name}({target.__bases__[0].__name__})"
    found = inspect.signature(target.__init__ if inspect.isclass(target) else target)
    parameters = [p for p in found.parameters.values() if p.name != "self"]
    return name + str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def _is_record(target: Any) -> bool:
    is_report = target.__module__.startswith("trainops_export.report")
    return is_report and dataclasses.is_dataclass(target)


def _fields(name: str, target: Any) -> str:
    own = [field.name for field in dataclasses.fields(target) if field.name not in _COMMON]
    return f"- `{name}`: {', '.join(own)}"


def _prose(docstring: str) -> str:
    """Google's sections become lists."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(docstring))
    text = re.sub(r"^Args:\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^    ([\w, *]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^    ", "", text, flags=re.MULTILINE)


def _entry(name: str, target: Any) -> Iterator[str]:
    if not (docstring := target.__doc__) or docstring.startswith(f"{name}("):
        raise SystemExit(f"Give {name} a docstring.")
    signature = textwrap.fill(_signature(name, target), 96, subsequent_indent="    ")
    yield from (f"### `{name}`", textwrap.indent(signature, "    "), _prose(docstring))
    is_ours = inspect.isclass(target) and ".trainers." not in target.__module__  # no overrides
    for attribute, member in vars(target).items() if is_ours else ():
        is_member = inspect.isfunction(member) or isinstance(member, property)
        if is_member and member.__doc__ and not attribute.startswith("_"):
            title = attribute if isinstance(member, property) else _signature(attribute, member)
            yield f"**`.{title}`**: {_prose(member.__doc__)}"


def page() -> str:
    parts = []
    for path, names in _MODULES.items():
        module = importlib.import_module(path)
        parts.append(f"## `{path}`")
        records = []
        for name in names or module.__all__:
            if inspect.ismodule(target := getattr(module, name)):
                continue
            if _is_record(target):
                records.append(_fields(name, target))
            else:
                parts += _entry(name, target)
        parts += [_REPORTS, "\n".join(records)] if records else []
    return "\n\n".join([_HEAD.strip(), *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
