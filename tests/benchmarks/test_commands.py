"""Each script imports without its optional packages, and takes the commands that are shown."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from benchmarks.harness.options import Script, count, some_of

ROOT = Path(__file__).parents[2]
SCRIPTS = sorted(ROOT.glob("benchmarks/*.py"))
PAGES = [ROOT / "docs" / f"{name}.md" for name in ("performance", "quality", "models")]


def commands(name, files):
    """The arguments of each `python -m benchmarks.<name>` in the files."""
    text = "\n".join(file.read_text(encoding="utf-8") for file in files).replace("\\\n", "")
    found = re.findall(rf"python -m benchmarks\.{name}\b([^`\n]*)", text)
    return [shlex.split(line, comments=True) for line in found]


@pytest.mark.parametrize("file", SCRIPTS, ids=lambda file: file.stem)
def test_a_script_has_help_and_takes_its_documented_commands(file, capsys):
    if file.stem == "kernels":
        pytest.importorskip("triton")
    parser = importlib.import_module(f"benchmarks.{file.stem}").script.parser
    assert commands(file.stem, PAGES), "no page shows this script"
    for arguments in commands(file.stem, [file, *PAGES]):
        assert callable(parser.parse_args(arguments).run)
        with pytest.raises(SystemExit, match=r"^0$"):
            parser.parse_args([*arguments, "--help"])
        assert "usage:" in capsys.readouterr().out


def test_the_pages_name_only_scripts_that_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r"benchmarks\.(\w+)", text)) == {file.stem for file in SCRIPTS}


@pytest.mark.parametrize(("line", "status"), [("check", False), ("check --sizes 3 4", True)])
def test_what_a_command_returns_is_the_exit_status(line, status, monkeypatch):
    script = Script("A question.")

    @script.command(count("--sizes", [1, 2]), some_of("--sides", ["ours", "theirs"]))
    def check(arguments):
        """Fails on large sizes."""
        assert arguments.sides == ["ours", "theirs"]
        return max(arguments.sizes) > 2

    monkeypatch.setattr("sys.argv", ["script", *line.split()])
    with pytest.raises(SystemExit) as ended:
        script.run()
    assert ended.value.code is status
