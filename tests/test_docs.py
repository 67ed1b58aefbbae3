"""The manual's examples run as written, and its links and names hold.

`python -m tests.test_docs PAGE...` stores fresh outputs in the pages.
"""

import configparser
import io
import re
import runpy
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

import constrained_gen as cg
from constrained_gen.cli.main import main
from tests.conftest import SMOL

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))
EXAMPLE = re.compile(
    r"(?P<example>^```python\n(?P<code>.*?)^```\n)(?P<output>\n```text output\n.*?^```\n)?",
    re.S | re.M,
)
DECIMAL = re.compile(r" *\d+\.\d+")


def blocks(page, language):
    """A fence that reads `python no-run` holds a fragment, or needs what CI lacks."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def with_fresh_outputs(page):
    """The page's text, with what each example prints now in the `text output` fence after it."""
    names = {"__name__": "example"}

    def run(match):
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(match["code"], page.name, "exec"), names)
        assert printed.getvalue() or "print(" not in match["code"]
        shown = f"\n```text output\n{printed.getvalue()}```\n" if match["output"] else ""
        return match["example"] + shown

    # In bfloat16, which some CPUs get, a near tie could fall either way.
    with mock.patch("constrained_gen.models.devices._cpu_has_bfloat16", return_value=False):
        return EXAMPLE.sub(run, page.read_text())


def check_examples(page):
    """Decimals may differ, as the last digits of a probability depend on the CPU."""
    fresh, stored = with_fresh_outputs(page), page.read_text()
    assert DECIMAL.sub("#", fresh) == DECIMAL.sub("#", stored)


@pytest.mark.slow
def test_the_readme_examples():
    assert "name='Ann' age=31" in "".join(blocks(README, "text output"))
    check_examples(README)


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
        printed = capsys.readouterr().out
        if "--output" in command:
            printed = Path(command[command.index("--output") + 1]).read_text()
        assert printed.strip()


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
@pytest.mark.extended
def test_a_page_of_examples(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    check_examples(page)


@pytest.mark.extended
def test_the_agent_calls_its_tools_and_answers(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["agent.py"])
    runpy.run_path(str(ROOT / "examples/agent.py"), run_name="__main__")
    *calls, answer = capsys.readouterr().out.split("°C\n", 2)
    assert [call.startswith("get_temperature(") for call in calls] == [True, True]
    assert "4" in answer and "22" in answer


@pytest.mark.parametrize(
    "page",
    [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *PAGES],
    ids=lambda page: page.name,
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"\b\w+/[\w/]+\.py", (ROOT / "docs/architecture.md").read_text())
    missing = [one for one in named if not (ROOT / "constrained_gen" / one).exists()]
    assert named and [one for one in missing if not (ROOT / one).exists()] == []


def test_every_page_and_public_name_is_listed():
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README.read_text()] == []
    reference = (ROOT / "docs/constraints.md").read_text()
    assert [name for name in cg.__all__ if not re.search(rf"`{name}\b", reference)] == []


def test_every_flag_and_extra_is_named(capsys):
    def help_of(*command):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        return capsys.readouterr().out

    commands = re.search(r"\{(.*?)\}", help_of())[1].split(",")
    flags = {flag for one in commands for flag in re.findall(r"--\w[\w-]+", help_of(one))}
    manual = "".join(page.read_text() for page in PAGES)
    assert "--schema" in flags and flags - set(re.findall(r"--\w[\w-]+", manual)) == set()

    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = set(setup["options.extras_require"]) - {"dev", "benchmarks", "notebooks"}
    reference = (ROOT / "docs/constraints.md").read_text()
    assert [extra for extra in extras if f"`{extra}`" not in reference] == []


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]):
        page.write_text(with_fresh_outputs(page))
