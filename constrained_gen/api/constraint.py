"""A compiled constraint, and the ways to hand it to transformers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from transformers import LogitsProcessorList

from constrained_gen.engines import compile_grammar
from constrained_gen.errors import ConstraintError, Incomplete
from constrained_gen.integrations.prefix_function import PrefixFunction, assumed_width
from constrained_gen.integrations.processor import ConstraintProcessor
from constrained_gen.integrations.refusals import NotPaged
from constrained_gen.schema.specs import ChoiceSpec, Spec
from constrained_gen.tracking.plan import Plan, shared_plan
from constrained_gen.tracking.rules import emittable
from constrained_gen.vocabulary import Stops, Vocabulary


class Constraint:
    """Immutable, picklable and safe to share between threads.

    Make one with `json_schema`, `regex`, `choice` or `lark`; the constructor is not public.
    """

    __slots__ = ("_bound", "_engine", "_grammar", "_spec", "_stops", "_vocabulary", "_width")

    def __init__(
        self, spec: Spec, vocabulary: Vocabulary, engine: str, stops: Stops, width: int | None
    ):
        self._spec = spec
        self._vocabulary = vocabulary
        self._engine = engine
        self._stops = stops
        self._width = width
        self._grammar = compile_grammar(spec, vocabulary, engine)
        self._bound: dict[int, Plan] = {}
        self._plan().check_spelling(spec.options if isinstance(spec, ChoiceSpec) else ())

    def __reduce__(self) -> tuple[Any, ...]:
        return Constraint, (self._spec, self._vocabulary, self._engine, self._stops, self._width)

    def __repr__(self) -> str:
        kind = type(self._spec).__name__.removesuffix("Spec").lower()
        return f"<Constraint {kind}, {self._engine}, {len(self._vocabulary)} tokens>"

    @property
    def min_tokens(self) -> int:
        """A budget of this many new tokens is enough, EOS included."""
        return self._plan().min_tokens()

    def logits_processor(self, max_new_tokens: int | None = None) -> ConstraintProcessor:
        """A processor for `model.generate(logits_processor=[...])`.

        Given the same `max_new_tokens` as `generate`, it completes the output within them.
        """
        return logits_processor([self], max_new_tokens)

    def generate_kwargs(self, max_new_tokens: int) -> dict[str, Any]:
        """Keywords for `model.generate` that wire in the constraint and its budget."""
        processor = self.logits_processor(max_new_tokens)
        kwargs = {
            "logits_processor": LogitsProcessorList([processor]),
            "stopping_criteria": NotPaged(),
            "max_new_tokens": max_new_tokens,
        }
        return kwargs | {"eos_token_id": list(self._stops.eos)}

    def prefix_allowed_tokens_fn(self) -> PrefixFunction:
        """A function for `model.generate(prefix_allowed_tokens_fn=...)`."""
        width = self._width or assumed_width(self._vocabulary, self._stops)
        return PrefixFunction(self._plan(width).rules)

    def accepts(self, text: str) -> bool:
        """Whether `text` is a complete output."""
        if not isinstance(text, str):
            raise TypeError(f"accepts() takes text, got {type(text).__name__}.")
        matcher = self._grammar.matcher()
        data = text.encode(errors="surrogatepass")
        return matcher.advance_all(self._vocabulary.byte_ids(data)) and matcher.accepting

    def parse(self, output: str | Sequence[int] | Any) -> Any:
        """The value of an output, given as text or as the new token ids of one row.

        Raises `Incomplete` if it stops early, and `ConstraintError` if it is not allowed.
        """
        is_text = isinstance(output, str)
        data = output.encode(errors="surrogatepass") if is_text else self._bytes(output)  # type: ignore[union-attr]
        matcher = self._grammar.matcher()
        steps = self._vocabulary.byte_ids(data)
        if not matcher.advance_all(steps):
            good = next(index for index, step in enumerate(steps) if not matcher.advance(step))
            before, after = (part.decode(errors="replace") for part in (data[:good], data[good:]))
            raise ConstraintError(
                f"The constraint does not allow {after[:30]!r} after {before[-30:]!r}. "
                "Pass only the generated part, without the prompt."
            )
        if not matcher.accepting:
            raise Incomplete(
                f"The output stops early, at {data.decode(errors='replace')[-40:]!r}. Pass "
                "max_new_tokens to the constraint as well, so that it ends in time."
            )
        return self._spec.value(data.decode())

    def _bytes(self, output: Any) -> bytes:
        ids = output.tolist() if hasattr(output, "tolist") else list(output)
        if len(ids) == 1 and isinstance(ids[0], list):
            ids = ids[0]
        if not all(hasattr(token, "__index__") for token in ids):
            raise TypeError("parse() takes text or the ids of one row. Parse a batch row by row.")
        tokens, eos = self._vocabulary.tokens, self._stops.eos
        # Encoder-decoder outputs begin with a special start token.
        if ids and 0 <= ids[0] < len(tokens) and not tokens[ids[0]]:
            starts_text = len(ids) > 1 and ids[1] not in eos
            if ids[0] not in eos or (starts_text and not self._grammar.matcher().accepting):
                ids = ids[1:]
        ids = ids[: next((index for index, token in enumerate(ids) if token in eos), len(ids))]
        for token in ids:
            if not 0 <= token < len(tokens) or not tokens[token]:
                raise ConstraintError(
                    f"Token {token} is special or unknown, so it is no part of a constrained text. "
                    "Pass only the generated ids, without the prompt."
                )
        return self._vocabulary.decode(ids)

    def _plan(self, width: int | None = None) -> Plan:
        if width is None:
            width = self._width or max(len(self._vocabulary), max(self._stops.eos) + 1)
        if width not in self._bound:
            self._bound[width] = shared_plan(
                self._grammar, emittable(self._vocabulary, self._stops, width)
            )
        return self._bound[width]


def logits_processor(
    constraints: Sequence[Constraint | None], max_new_tokens: int | None = None
) -> ConstraintProcessor:
    """A processor with one constraint per prompt; None leaves that prompt free."""
    entries = [constraints] if isinstance(constraints, Constraint) else list(constraints)
    if not entries or not all(entry is None or isinstance(entry, Constraint) for entry in entries):
        raise TypeError(
            "logits_processor() takes a list with a Constraint or None for each prompt. "
            "Build one with json_schema(), regex(), choice() or lark()."
        )
    if max_new_tokens is not None:
        if isinstance(max_new_tokens, bool) or not hasattr(max_new_tokens, "__index__"):
            raise TypeError(f"max_new_tokens must be a whole number, got {max_new_tokens!r}.")
        for plan in {entry._plan() for entry in entries if entry}:
            plan.check_budget(max_new_tokens)
    return ConstraintProcessor(
        [entry._plan if entry else None for entry in entries], max_new_tokens
    )
