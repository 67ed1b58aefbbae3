"""Stored constraints: today's format in `current`, and those of earlier releases in `old`.

Old pickles also name modules that are gone. Importing this package registers a stand-in for each,
which imports a class from its present home when a pickle asks for it.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# With the packages that held them, which Python imports first.
_OLD_MODULES = ("reply", "reply.spec", "grammar.structural", "grammar.structural.spec")


def _moved_class(name: str) -> Any:
    if name not in ("Calling", "ReplySpec", "Thinking"):
        raise AttributeError(name)
    return getattr(import_module("constrained_gen.schema.replies"), name)


for _path in _OLD_MODULES:
    _module = sys.modules[f"constrained_gen.{_path}"] = ModuleType(f"constrained_gen.{_path}")
    vars(_module)["__getattr__"] = _moved_class
