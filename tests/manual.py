"""The examples of today's manual, and of the last release's, which must go on working."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def pages(root=ROOT):
    return ["README.md", *sorted(f"docs/{page.name}" for page in root.glob("docs/*.md"))]


def code_blocks(file):
    """[language, code] of each."""
    return list(map(list, re.findall(r"```(\w+)\n(.*?)```", file.read_text(), re.DOTALL)))


def examples(page, edition="present", language=None):
    if edition == "present":
        blocks = code_blocks(ROOT / page)
    else:
        blocks = json.loads((ROOT / "tests/released/v2/examples.json").read_text())[page]
    return [code for kind, code in blocks if language in (None, kind)]


def each_edition(*names):
    """Runs a test for each `edition` of these pages, or once where the examples are the same."""
    differ = any(examples(page) != examples(page, "released") for page in names)
    return pytest.mark.parametrize("edition", ["present", "released"][: 1 + differ])
