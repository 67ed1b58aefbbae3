"""The manual's examples run as written, and its links and names hold."""

import re
import shlex
from pathlib import Path

import pytest

import constrained_gen as cg
from constrained_gen.cli.main import main
from tests.conftest import SMOL

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))


def blocks(page, language):
    """A fence that reads `python no-run` holds a fragment, or needs what CI lacks."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def run(page):
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "example"})


@pytest.mark.slow
def test_the_readme_example(capsys):
    run(README)
    assert re.fullmatch(r"name='Ann' age=31\n[0-9]{4}\n", capsys.readouterr().out)


@pytest.mark.slow
def test_the_readme_commands(capsys, monkeypatch, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    lines = (line for block in blocks(README, "sh") for line in block.splitlines())
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("constrained-gen")]
    assert len(commands) > 1
    for command in commands:
        # The default model is three times the size.
        assert main(command + ["--model", SMOL] * (command[0] != "check")) == 0
        assert any(capsys.readouterr())


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
@pytest.mark.slow
def test_a_page_of_examples(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run(page)
    assert capsys.readouterr().out or "print(" not in "".join(blocks(page, "python"))


@pytest.mark.parametrize(
    "page", [README, ROOT / "CONTRIBUTING.md", *PAGES], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_every_page_and_public_name_is_listed():
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README.read_text()] == []
    reference = (ROOT / "docs/constraints.md").read_text()
    assert [name for name in cg.__all__ if not re.search(rf"`{name}\b", reference)] == []
