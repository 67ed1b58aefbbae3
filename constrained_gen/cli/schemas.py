"""A schema as the command line names it: a file, JSON text, or a class in Python code."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

HELP = "a JSON or YAML file, or a Python type as in models.py:Invoice"

_CLASS = re.compile(r"(?P<module>[^{].*\.py|[\w.]+):(?P<name>[^\W\d][\w.]*)")

own_modules: list[ModuleType] = []
"""The user's code that `load` ran, which other machines do not have."""


def load(given: str) -> Any:
    """What `json_schema` takes."""
    if not (found := _CLASS.fullmatch(given)) or Path(given).is_file():
        if given.endswith(".py"):
            raise ValueError(f"Name the class too, as in {given}:Invoice.")
        return given
    source, name = found["module"], found["name"]
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise OSError(f"{source} does not exist. Give {HELP}.")
    try:
        module = _load_module(source, is_file)
    except (Exception, SystemExit) as error:
        raise ImportError(f"Cannot import {source}: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type) and value.__module__ == module.__name__
        ]
        raise ValueError(
            f"{source} has no {name!r}. Its classes are: {', '.join(own) or 'none'}."
        ) from None


def _load_module(source: str, is_file: bool) -> ModuleType:
    folder = Path(source).resolve().parent if is_file else Path.cwd()
    sys.path.append(str(folder))  # for its neighbours; last, so that it hides no library
    before = set(sys.modules)
    module = _run(Path(source).resolve()) if is_file else importlib.import_module(source)
    for name in sys.modules.keys() - before:
        top = name.partition(".")[0]
        is_near = (folder / top).is_dir() or (folder / f"{top}.py").is_file()
        if top not in before and (is_near or (is_file and sys.modules[name] is module)):
            own_modules.append(sys.modules[name])
    return module


def _run(path: Path) -> ModuleType:
    """Under a name of its own, since a user's types.py must not replace Python's."""
    spec = importlib.util.spec_from_file_location(f"_schema_{path.stem.replace('.', '_')}", path)
    assert spec and spec.loader
    # pydantic looks the module up there, for annotations that are text.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
