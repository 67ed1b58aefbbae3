"""Safe, valid and fast constrained generation for Hugging Face transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from constrained_gen import pickles as pickles  # old pickles name modules that it stands in for
from constrained_gen.errors import (
    BudgetTooSmall,
    ConstraintError,
    DeadEnd,
    Incomplete,
    UnsupportedSchema,
)

if TYPE_CHECKING:
    from constrained_gen import kernels
    from constrained_gen.api.builders import choice, gbnf, json_schema, lark, regex, tool_call
    from constrained_gen.api.constraint import Constraint, logits_processor
    from constrained_gen.api.labels import LabelFile, Profile, Report, review, score
    from constrained_gen.api.llm import LLM, extract, generate, rank, stream
    from constrained_gen.api.result import Result, ToolCall
    from constrained_gen.diagnosis import doctor
    from constrained_gen.hf.allowed_tokens import AllowedTokens, clamp
    from constrained_gen.hf.logits_bias import LogitsBias
    from constrained_gen.integrations.outlines import OutlinesSampler
    from constrained_gen.schema.python.quote import Quote
    from constrained_gen.schema.replies import Thinking

__all__ = [
    "LLM",
    "AllowedTokens",
    "BudgetTooSmall",
    "Constraint",
    "ConstraintError",
    "DeadEnd",
    "Incomplete",
    "LabelFile",
    "LogitsBias",
    "OutlinesSampler",
    "Profile",
    "Quote",
    "Report",
    "Result",
    "Thinking",
    "ToolCall",
    "UnsupportedSchema",
    "choice",
    "clamp",
    "doctor",
    "extract",
    "gbnf",
    "generate",
    "json_schema",
    "kernels",
    "lark",
    "logits_processor",
    "rank",
    "regex",
    "review",
    "score",
    "stream",
    "tool_call",
]

# Loaded on first use: torch takes seconds to import, and some commands never need it.
_NAMES_BY_MODULE = {
    "api.builders": ("choice", "gbnf", "json_schema", "lark", "regex", "tool_call"),
    "api.constraint": ("Constraint", "logits_processor"),
    "api.labels": ("LabelFile", "Profile", "Report", "review", "score"),
    "api.llm": ("LLM", "extract", "generate", "rank", "stream"),
    "api.result": ("Result", "ToolCall"),
    "diagnosis": ("doctor",),
    "hf.allowed_tokens": ("AllowedTokens", "clamp"),
    "hf.logits_bias": ("LogitsBias",),
    "integrations.outlines": ("OutlinesSampler",),
    "schema.python.quote": ("Quote",),
    "schema.replies": ("Thinking",),
}

if not TYPE_CHECKING:  # so that type checkers still catch misspelt names

    def __getattr__(name: str) -> Any:
        if name == "kernels":
            return import_module(f"{__name__}.kernels")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
