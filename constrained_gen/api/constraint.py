"""A compiled constraint, and the ways to hand it to transformers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from transformers import LogitsProcessorList

from constrained_gen.api.outputs import Outputs, PlainOutputs
from constrained_gen.api.reply_outputs import ReplyOutputs
from constrained_gen.engines import compile_grammar
from constrained_gen.engines.contract import Grammar
from constrained_gen.errors import ConstraintError
from constrained_gen.integrations.caller import running_model
from constrained_gen.integrations.prefix_function import PrefixFunction, assumed_width
from constrained_gen.integrations.processor import ConstraintProcessor
from constrained_gen.integrations.refusals import NotPaged
from constrained_gen.reply.plan import ReplyPlan, reply_plan
from constrained_gen.reply.spec import ReplySpec
from constrained_gen.schema import export
from constrained_gen.schema.specs import ChoiceSpec, Spec
from constrained_gen.tracking.plan import Plan, shared_plan
from constrained_gen.tracking.rules import Rules, emittable
from constrained_gen.tracking.tracker import Tokens
from constrained_gen.vocabulary import Stops, Vocabulary, head_width

if TYPE_CHECKING:
    from constrained_gen.api.explanation import Explanation


class Constraint:
    """Immutable, picklable and safe to share between threads.

    Make one with `json_schema`, `regex`, `choice`, `lark` or `tool_call`; the constructor is not
    public.
    """

    __slots__ = ("_bound", "_engine", "_grammar", "_spec", "_stops", "_vocabulary", "_width")

    def __init__(
        self,
        spec: Spec | ReplySpec,
        vocabulary: Vocabulary,
        engine: str,
        stops: Stops,
        width: int | None,
        grammar: Grammar | None = None,
    ):
        self._spec = spec
        self._vocabulary = vocabulary
        self._engine = engine
        self._stops = stops
        self._width = width
        self._grammar = grammar  # once compiled; a reply has several, in its plan
        self._bound: dict[int, Plan] = {}
        answer = spec.answer if isinstance(spec, ReplySpec) else spec
        self._plan().check_spelling(answer.options if isinstance(answer, ChoiceSpec) else ())

    def __reduce__(self) -> tuple[Any, ...]:
        return Constraint, (self._spec, self._vocabulary, self._engine, self._stops, self._width)

    def __repr__(self) -> str:
        kind = type(self._spec).__name__.removesuffix("Spec").lower()
        return f"<Constraint {kind}, {self._engine}, {len(self._vocabulary)} tokens>"

    @property
    def min_tokens(self) -> int:
        """A budget of this many new tokens is enough, EOS included."""
        return self._plan().min_tokens()

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        """The tools of a `tool_call`, for `apply_chat_template(..., tools=)`."""
        calling = self._spec.calling if isinstance(self._spec, ReplySpec) else None
        return [tool.listing() for tool in calling.offered] if calling else None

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
        return PrefixFunction(self._rules_without_scores)

    def accepts(self, text: str) -> bool:
        """Whether `text` is a complete output."""
        if not isinstance(text, str):
            raise TypeError(f"accepts() takes text, got {type(text).__name__}.")
        return self._outputs().accepts(text)

    def parse(self, output: str | Sequence[int] | Any) -> Any:
        """The value of an output, given as text or as the new token ids of one row.

        Raises `Incomplete` if it stops early, and `ConstraintError` if it is not allowed.
        """
        if isinstance(output, str):
            return self._outputs().parse_text(output)
        ids = output.tolist() if hasattr(output, "tolist") else list(output)
        if len(ids) == 1 and isinstance(ids[0], list):
            ids = ids[0]
        if not all(hasattr(token, "__index__") for token in ids):
            raise TypeError("parse() takes text or the ids of one row. Parse a batch row by row.")
        return self._outputs().parse_ids(ids)

    def explain(self, model: Any, tokenizer: Any, prompt: Any, **kwargs: Any) -> Explanation:
        """Generate as `generate` does, with its keywords, and say what decided each token."""
        from constrained_gen.api.explaining import explain  # it builds on this module

        return explain(self, model, tokenizer, prompt, **kwargs)

    def response_format(self, name: str | None = None) -> dict[str, Any]:
        """The `response_format` of an OpenAI-style request for the same JSON."""
        if isinstance(self._spec, ReplySpec):
            raise ConstraintError(
                "A response_format cannot hold thinking or tool calls. Export a constraint "
                "without them, and give a server the tools as constraint.tools."
            )
        return export.response_format(self._spec, name)

    def _for_model(self, stops: Stops, width: int) -> Constraint:
        if (stops, width) == (self._stops, self._width):
            return self
        return Constraint(self._spec, self._vocabulary, self._engine, stops, width, self._grammar)

    def _outputs(self) -> Outputs:
        plan = self._plan()
        if isinstance(self._spec, ReplySpec):
            assert isinstance(plan, ReplyPlan)
            return ReplyOutputs(self._spec, plan, self._stops.eos)
        return PlainOutputs(self._spec, plan, self._stops.eos)

    def _rules_without_scores(self, prompt: Tokens) -> Rules:
        width = self._width
        # Tags are added tokens, which only the model can vouch for.
        if width is None and isinstance(self._spec, ReplySpec) and (model := running_model()):
            width = head_width(model)
        plan = self._plan(width or assumed_width(self._vocabulary, self._stops))
        return plan.for_prompt(prompt).rules

    def _plan(self, width: int | None = None) -> Plan:
        spec, vocabulary, stops = self._spec, self._vocabulary, self._stops
        if width is None:
            width = self._width or max(len(vocabulary), max(stops.eos) + 1)
        if width in self._bound:
            return self._bound[width]
        if isinstance(spec, ReplySpec):
            plan: Plan = reply_plan(spec, vocabulary, self._engine, stops, width)
        else:
            self._grammar = self._grammar or compile_grammar(spec, vocabulary, self._engine)
            plan = shared_plan(self._grammar, emittable(vocabulary, stops, width))
        return self._bound.setdefault(width, plan)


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
    if max_new_tokens is not None:
        if isinstance(max_new_tokens, bool) or not hasattr(max_new_tokens, "__index__"):
            raise TypeError(f"max_new_tokens must be a whole number, got {max_new_tokens!r}.")
        for plan in {entry._plan() for entry in entries if entry}:
            plan.check_budget(max_new_tokens)
    return ConstraintProcessor(
        [entry._plan if entry else None for entry in entries], max_new_tokens
    )
