import io
import json
import re
import subprocess
import sys

import jsonschema
import pytest

from constrained_gen.cli.main import main

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model, tokenizer):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    (path / "schema.json").write_text(json.dumps(SCHEMA))
    return path


@pytest.mark.slow
def test_only_the_result_is_printed(folder):
    command = ["generate", "--schema", folder / "schema.json", "--model", folder, "hello"]
    done = subprocess.run(
        [sys.executable, "-m", "constrained_gen", *command], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    jsonschema.validate(json.loads(done.stdout), SCHEMA)


def test_a_terminal_sees_the_text_grow(folder, capsys, monkeypatch):
    command = ["generate", "--model", str(folder), "--regex", r"(\d, ){9}\x1b", "hello"]
    assert main(command) == 0
    whole, terminal, shown = capsys.readouterr().out, io.StringIO(), set()
    terminal.isatty, terminal.flush = lambda: True, lambda: shown.add(terminal.getvalue())
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(command) == 0
    assert len(shown) > 3 and terminal.getvalue() == whole.replace("\x1b", "\\u001b")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--regex", r"\d{4}", "year?"], r"\d{4}"),
        (["--choice", "yes", "no", "Is it?"], "yes|no"),
        (["Is it?", "--choice", "yes", "--choice", "no"], "yes|no"),
    ],
)
def test_regex_and_choice(folder, capsys, arguments, expected):
    assert main(["generate", "--model", str(folder), *arguments]) == 0
    assert re.fullmatch(f"({expected})\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--schema", "missing.json", "a"], "missing.json"),
        (["--regex", "(", "a"], "("),
        (["--regex", "a", "--model", "./no/such/folder", "a"], "Cannot load the model"),
        (["--regex", "a", "--device", "cuda:99", "a"], "--device cpu"),
        (["--regex", "a{50}", "--max-new-tokens", "3", "a"], "tokens"),
    ],
)
def test_an_error_is_one_line(folder, capsys, arguments, words):
    assert main(["generate", "--model", str(folder), *arguments]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert err.count("\n") == 1
    assert words in err


def test_a_usage_error_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "--regex", "a"])
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.slow
def test_importing_touches_neither_cuda_nor_an_extra():
    code = """
import sys, constrained_gen as cg
assert "torch" not in sys.modules
for name in cg.__all__:
    getattr(cg, name)
import torch
assert not torch.cuda.is_initialized()
print(sorted({"outlines", "outlines_core", "lmformatenforcer", "liger_kernel", "fla", "ray"}
    & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
