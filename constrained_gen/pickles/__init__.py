"""Stored constraints: today's format in `current`, and those of earlier releases in `old`.
A stored `LLM` is in `llm`.

Old pickles also name modules that are gone. Importing this package registers a stand-in for each,
which imports a name from its present home when a pickle asks for it.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_REPLIES = dict.fromkeys(("Calling", "ReplySpec", "Thinking"), "schema.replies")
# By old module, the present home of each name. Their packages stand here too, as Python imports
# those first.
_OLD_MODULES: dict[str, dict[str, str]] = {
    "reply": {},
    "reply.spec": _REPLIES,
    "grammar.structural": {},
    "grammar.structural.spec": _REPLIES,
    "kernels.guard": {},
    "kernels.guard.inputs": {"_move_inputs": "kernels.placement"},  # a guarded model's hook
}


def _moved(homes: dict[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    return getattr(import_module(f"constrained_gen.{homes[name]}"), name)


for _path, _homes in _OLD_MODULES.items():
    _module = sys.modules[f"constrained_gen.{_path}"] = ModuleType(f"constrained_gen.{_path}")
    vars(_module)["__getattr__"] = partial(_moved, _homes)
