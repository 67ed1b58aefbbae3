"""One `Matcher` contract, and one module or package per engine."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

from constrained_gen.automata.context_free.gbnf_reader import is_gbnf, read_gbnf
from constrained_gen.automata.context_free.lark_reader import read_lark
from constrained_gen.automata.context_free.rules import Rules
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.base import Grammar
from constrained_gen.grammar.backends.earley import EarleyGrammar
from constrained_gen.schema.specs import GbnfSpec, LarkSpec, ParserSpec, Spec
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

# By name: our module, which has `compile_grammar`, and the library that it imports.
_ENGINES = {
    "llguidance": ("llguidance.backend", "llguidance"),
    "outlines": ("outlines", "outlines_core"),
    "lm-format-enforcer": ("lmfe", "lmformatenforcer"),
}
# What only one engine can run.
_OWN: dict[type, tuple[str, str]] = {
    LarkSpec: ("llguidance", "a Lark grammar"),
    GbnfSpec: ("llguidance", "a GBNF grammar"),
    ParserSpec: ("lm-format-enforcer", "a parser object other than a JsonSchemaParser"),
}


def default_engine(spec: Spec) -> str:
    return _OWN[type(spec)][0] if type(spec) in _OWN else "llguidance"


@per_vocabulary(64)
def compile_grammar(vocabulary: Vocabulary, spec: Spec, engine: str) -> Grammar:
    if engine not in _ENGINES:
        raise ValueError(f"Unknown engine {engine!r}. Choose from {', '.join(_ENGINES)}.")
    only, what = _OWN.get(type(spec), (engine, ""))
    if engine != only:
        raise ConstraintError(f'The {engine} engine cannot run {what}. Use engine="{only}".')
    if isinstance(spec, LarkSpec | GbnfSpec) and (rules := _read(spec)):
        return EarleyGrammar(rules, vocabulary)
    module, library = _ENGINES[engine]
    if find_spec(library) is None:
        raise ImportError(
            f"engine=\"{engine}\" needs {library}. In a clone, run: pip install '.[{engine}]'"
        )
    backend = import_module(f"{__name__}.{module}")
    grammar: Grammar = backend.compile_grammar(spec, vocabulary)
    return grammar


def _read(spec: LarkSpec | GbnfSpec) -> Rules | None:
    """None for a grammar in llguidance's own dialect."""
    if isinstance(spec, GbnfSpec):
        return read_gbnf(spec.grammar)
    if is_gbnf(spec.grammar):
        raise ConstraintError("This grammar is in GBNF, not Lark. Use cg.gbnf(text, tokenizer).")
    return read_lark(spec.grammar)
