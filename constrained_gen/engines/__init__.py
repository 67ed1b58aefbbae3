"""One `Matcher` contract, and one module per engine."""

from __future__ import annotations

from functools import lru_cache
from importlib import import_module

from constrained_gen.engines.contract import Grammar
from constrained_gen.schema.specs import Spec
from constrained_gen.vocabulary import Vocabulary

# Each module has `compile_grammar(spec, vocabulary)`.
_MODULES = {"llguidance": "llguidance"}


@lru_cache(maxsize=64)
def compile_grammar(spec: Spec, vocabulary: Vocabulary, engine: str) -> Grammar:
    if engine not in _MODULES:
        raise ValueError(f"Unknown engine {engine!r}. Choose from {', '.join(_MODULES)}.")
    module = import_module(f"{__name__}.{_MODULES[engine]}")
    grammar: Grammar = module.compile_grammar(spec, vocabulary)
    return grammar
