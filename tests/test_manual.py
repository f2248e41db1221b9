"""The examples that stand alone are run as they are printed, and as the release printed them."""

import ast
import re
import subprocess
import sys

import pytest

from benchmarks import results
from benchmarks.headlines import with_headlines
from benchmarks.page import page as page_of_figures
from scripts import api_reference
from tests import manual
from tests.manual import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/syncbn.md", "docs/capture.md"])
@pytest.mark.slow
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["released"] if page == "README.md" else ["present", "released"]
    editions = (manual.examples(page, each, "python") for each in names)
    examples = dict.fromkeys(example for edition in editions for example in edition)
    assert examples
    for example in examples:
        exec(example, {})


@pytest.mark.slow
def test_the_readme_trains_on_two_ranks_and_verifies_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    commands, script = manual.examples("README.md")[:2]
    (tmp_path / "train.py").write_text(script)
    program, *arguments = commands.splitlines()[-1].split()
    launch = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *arguments]
    result = subprocess.run(launch, cwd=tmp_path, capture_output=True, text=True)
    assert (program, result.returncode) == ("torchrun", 0), result.stderr
    assert "Parity: passed" in result.stdout and (tmp_path / "model.onnx").exists()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


@pytest.mark.slow
def test_make_docs_has_been_run():
    stored, readme = results.stored(results.DOCS), (ROOT / "README.md").read_text()
    assert api_reference.PAGE.read_text() == api_reference.page()
    assert (results.DOCS / "benchmarks.md").read_text() == page_of_figures(stored)
    assert readme == with_headlines(readme, stored)


def test_show_prints_what_the_page_leaves_out():
    line = [sys.executable, "-m", "benchmarks", "--show", "fused_models"]
    printed = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    tables = results.stored(results.DOCS)["fused_models"].tables
    assert len(tables) > 1 and all(table.grid() in printed for table in tables)


def test_the_page_of_errors_quotes_real_messages():
    files = [*ROOT.glob("trainops/**/*.py"), *ROOT.glob("export/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r"^\| `(.*?)` \|", prose(ROOT / "docs/errors.md"), flags=re.MULTILINE)
    assert quoted and [message for message in quoted if message not in texts] == []
