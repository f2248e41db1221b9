"""The examples that stand alone are run as they are printed, and as the release printed them."""

import re
from pathlib import Path

import pytest

from tests import manual

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/syncbn.md", "docs/capture.md"])
@pytest.mark.slow
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    editions = (manual.examples(page, each, "python") for each in ("present", "released"))
    examples = dict.fromkeys(example for edition in editions for example in edition)
    assert examples
    for example in examples:
        exec(example, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
