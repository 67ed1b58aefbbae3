"""A compiled constraint, and the ways to hand it to transformers."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from constrained_gen.engine.explain import Explanation, explain
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.attachment import Attachment, attached_to, warn_of_replacement
from constrained_gen.hf.continuous_batching import generate_batch
from constrained_gen.hf.processor import ConstraintProcessor, PrefixFunction, generate_kwargs
from constrained_gen.pickles import current, old
from constrained_gen.schema import export
from constrained_gen.schema.replies import ReplySpec


class Constraint:
    """Immutable, picklable and safe to share between threads.

    Make one with `json_schema`, `regex`, `choice`, `lark`, `gbnf` or `tool_call`; the constructor
    is not public.
    """

    __slots__ = ("_compiled",)

    def __init__(self, *stored: Any):
        """Only pickles of 0.2 call this. All else goes through `constraint_of`."""
        self._compiled = old.from_version_1(*stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (current.to_data(self._compiled),)

    def __copy__(self) -> Constraint:
        return self

    def __repr__(self) -> str:
        compiled = self._compiled
        kind = type(compiled.spec).__name__.removesuffix("Spec").lower()
        return f"<Constraint {kind}, {compiled.backend_name}, {len(compiled.vocabulary)} tokens>"

    @property
    def min_tokens(self) -> int:
        """A budget of this many new tokens is enough, EOS included."""
        return self._compiled.min_tokens()

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        """The tools of a `tool_call`, for `apply_chat_template(..., tools=)`."""
        return copy.deepcopy(self._compiled.tools)

    def logits_processor(self, max_new_tokens: int | None = None) -> ConstraintProcessor:
        """A processor for `model.generate(logits_processor=[...])`.

        Given the same `max_new_tokens` as `generate`, it completes the output within them.
        """
        return logits_processor([self], max_new_tokens)

    def generate_kwargs(self, max_new_tokens: int) -> dict[str, Any]:
        """Keywords for `model.generate` that wire in the constraint and its budget."""
        return generate_kwargs(self._compiled, max_new_tokens)

    def attach(self, model: Any) -> AbstractContextManager[None]:
        """A `with` block in which every `generate` of `model` is constrained, on any thread.

        It is for frameworks that call the model themselves, and covers continuous batching too.
        Each call's output is completed within its own budget, and ends with its own EOS id.
        `model` may be wrapped, as by PEFT. Copies of it are not constrained.
        """
        return Attachment(self._compiled, model)

    def generate_batch(
        self, model: Any, inputs: list[list[int]], max_new_tokens: int, **kwargs: Any
    ) -> Any:
        """`model.generate_batch`, transformers' continuous batching, under this constraint.

        It takes that method's keywords, and generation settings such as `do_sample`.
        """
        self._compiled.check_source()
        under_attachment(model, self._compiled)
        return generate_batch(self._compiled, model, inputs, max_new_tokens, kwargs)

    def prefix_allowed_tokens_fn(self) -> PrefixFunction:
        """A function for `model.generate(prefix_allowed_tokens_fn=...)`."""
        self._compiled.check_source()
        return PrefixFunction(self._compiled)

    def accepts(self, text: str) -> bool:
        """Whether `text` is a complete output."""
        if not isinstance(text, str):
            raise TypeError(f"accepts() takes text, got {type(text).__name__}.")
        self._compiled.check_source(decoding=False)
        return self._compiled.outputs.accepts(text)

    def parse(self, output: str | Sequence[int] | Any) -> Any:
        """The value of an output, given as text or as the new token ids of one row.

        Raises `Incomplete` if it stops early, and `ConstraintError` if it is not allowed.
        """
        self._compiled.check_source(decoding=False)
        if isinstance(output, str):
            return self._compiled.outputs.parse_text(output)
        ids = output.tolist() if hasattr(output, "tolist") else list(output)
        if len(ids) == 1 and isinstance(ids[0], list):
            ids = ids[0]
        if not all(hasattr(token, "__index__") for token in ids):
            raise TypeError("parse() takes text or the ids of one row. Parse a batch row by row.")
        return self._compiled.outputs.parse_ids(ids)

    def explain(self, model: Any, tokenizer: Any, prompt: Any, **kwargs: Any) -> Explanation:
        """Generate as `generate` does, with its keywords, and say what decided each token."""
        options = GenerationOptions.parse(model, {"fast": False, **kwargs})
        under_attachment(model, self._compiled)
        return explain(self._compiled, tokenizer, prompt, options)

    def response_format(self, name: str | None = None) -> dict[str, Any]:
        """The `response_format` of an OpenAI-style request for the same JSON."""
        if isinstance(self._compiled.spec, ReplySpec):
            raise ConstraintError(
                "A response_format cannot hold thinking or tool calls. Export a constraint "
                "without them, and give a server the tools as constraint.tools."
            )
        return export.response_format(self._compiled.spec, name)


def restore(data: dict[str, Any]) -> Constraint:
    """The one name in a constraint's pickle, so it stays here."""
    return constraint_of(current.from_data(data))


def constraint_of(compiled: CompiledConstraint) -> Constraint:
    constraint = Constraint.__new__(Constraint)
    constraint._compiled = compiled
    return constraint


def compiled_of(constraint: Constraint) -> CompiledConstraint:
    """A function, so that it is no part of the public class."""
    return constraint._compiled


def compiled_all(given: Any) -> Any:
    """A `constraint` argument for the layers below, which know only compiled constraints."""
    if isinstance(given, list | tuple):
        return list(map(compiled_all, given))
    return given._compiled if isinstance(given, Constraint) else given


def under_attachment(model: Any, given: Any) -> Any:
    """What `compiled_all` gave, with the model's attached constraint for each that is None."""
    if (attached := attached_to(model)) is None:
        return given
    entries = given if isinstance(given, list) else [given]
    if any(one is not None and one is not attached for one in entries):
        warn_of_replacement()
    filled = [attached if one is None else one for one in entries]
    return filled if isinstance(given, list) else filled[0]


def logits_processor(
    constraints: Sequence[Constraint | None], max_new_tokens: int | None = None
) -> ConstraintProcessor:
    """A processor with one constraint per prompt; None leaves that prompt free."""
    entries = [constraints] if isinstance(constraints, Constraint) else list(constraints)
    if not entries or not all(entry is None or isinstance(entry, Constraint) for entry in entries):
        raise TypeError(
            "logits_processor() takes a list with a Constraint or None for each prompt. "
            "Build one with json_schema(), regex(), choice(), lark() or tool_call()."
        )
    compiled = [entry._compiled if entry else None for entry in entries]
    for one in filter(None, compiled):
        one.check_source()
    return ConstraintProcessor(compiled, max_new_tokens)
