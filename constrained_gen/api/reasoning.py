"""`reason_first`: a free draft, and then the constrained answer with that draft in view."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from constrained_gen.api.bare_values import AnswerObjects
from constrained_gen.api.builders import build
from constrained_gen.api.call import Call, Results, Steps, grouped, stage
from constrained_gen.api.constraint import compiled_of
from constrained_gen.api.request import Request, RequestRow
from constrained_gen.api.result import Result
from constrained_gen.api.sources import Constraints, sources_for
from constrained_gen.chat import media
from constrained_gen.chat.prompts import Prompt, is_new_turn
from constrained_gen.chat.templates import ChatTemplate, message
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.settings import Settings
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec
from constrained_gen.schema.view import SchemaView
from constrained_gen.vocabulary import text_tokenizer

Start = Callable[[list[Prompt], Constraints, dict[str, Any]], tuple[Request, Call]]

# These say when the answer ends or what it may hold, which is not meant for the draft.
_FOR_THE_ANSWER = (
    *("max_length", "min_length", "min_new_tokens", "stop_strings", "stopping_criteria"),
    *("logits_processor", "prefix_allowed_tokens_fn", "streamer", "logprobs", "top_logprobs"),
    *("length_penalty", "early_stopping", "source"),
)
_PER_PROMPT = ("seed", "source")
_SEAM = 8  # tokens that a draft may gain when it is encoded again, inside the template


class DraftedCall:
    """`start` prepares one ordinary call. Each sample has a draft of its own; beams share one."""

    def __init__(
        self,
        start: Start,
        settings: Settings,
        tokenizer: Any,
        prompts: list[Prompt],
        constraints: Constraints,
        kwargs: dict[str, Any],
        limit: int,
    ):
        _check(settings, constraints, limit)
        kwargs = dict(kwargs)
        sources = sources_for(prompts, constraints, kwargs)
        if any(one is not None for one in sources):
            kwargs["source"] = sources  # since the last user message will be ours
        for name, kind in (("images", "image"), ("audio", "audio")):
            if (items := kwargs.pop(name, None)) is not None:
                prompts = [*media.with_media(prompts, items, kind)]
        template = (kwargs.get("chat_template_kwargs") or {}).get("chat_template")
        self._is_chat = ChatTemplate(tokenizer, template).owner is not None
        self._objects = AnswerObjects(constraints, kwargs, self._is_chat)
        constraints = self._objects.constraints
        self._start, self._tokenizer, self._kwargs = start, tokenizer, kwargs
        self._prompts, self._constraints, self._question = prompts, constraints, cache(_question)

        # The answer's settings are checked before any draft is written.
        bare = [self._followed(number, "") for number in range(len(prompts))]
        self._request, call = start(bare, constraints, kwargs)
        if not is_new_turn(self._request.rows[0].chat):
            raise ValueError(
                "reason_first needs a new turn to reason in. Leave it out, or end the chat with "
                "the user's message."
            )
        self.size, self._answers = call.size, call.outputs
        self._samples = 1 if (settings.value("num_beams") or 1) > 1 else self._request.copies

        @cache
        def free(tools: CompiledConstraint | None) -> CompiledConstraint:
            """Text and no calls. Unlike None, it closes a thinking block that a template opens."""
            calling = tools.calling if tools else None
            shown = calling and replace(calling, tools=(), required=False)
            eos = self._request.eos
            return compiled_of(build(None, tokenizer, settings.model, eos, None, None, shown))

        drafting = {name: value for name, value in kwargs.items() if name not in _FOR_THE_ANSWER}
        if self._samples < self._request.copies or settings.value("num_beams"):
            drafting |= {"num_beams": 1, "num_return_sequences": self._samples}
        texts: Constraints = [free(one if one and one.calling else None) for one in constraints]
        # EOS, and the tags that some templates put around a reply, do not count.
        drafting["max_new_tokens"] = limit + max(one.min_tokens() for one in {*texts} if one)
        self._drafting = start(prompts, texts, drafting)[1]
        self._drafts: list[Result] = []

    def steps(self) -> Steps:
        yield from stage(self._drafting.steps)
        outputs: Results = self._drafting.outputs
        count, samples, kwargs = self._drafting.size, self._samples, dict(self._kwargs)
        drafts = [self._fitted(index, outputs.result(index)) for index in range(count)]
        prompts = [self._followed(index // samples, one.text) for index, one in enumerate(drafts)]
        for name in _PER_PROMPT:
            if isinstance(given := kwargs.get(name), list | tuple):
                kwargs[name] = [given[index // samples] for index in range(count)]
        if samples > 1:
            kwargs["num_return_sequences"] = 1
        constraints = [self._constraints[index // samples] for index in range(count)]
        call = self._start(prompts, constraints, kwargs)[1]
        self._drafts, self._answers = drafts, call.outputs
        yield from call.steps

    def result(self, index: int) -> Result:
        answer, at = self._answers.result(index), index * self._drafting.size // self.size
        draft = self._drafts[at] if self._drafts else self._drafting.outputs.result(at)
        if draft.error and not answer.error:
            return replace(draft, value=None, text="", token_ids=[])
        answer = self._objects.unwrap(index // self._request.copies, answer)
        usage = draft.usage + answer.usage if self._drafts else draft.usage
        return replace(answer, reasoning=draft.text, usage=usage)

    def results(self) -> list[Any]:
        return grouped(self, self.size, len(self._prompts))

    def row(self, index: int) -> RequestRow:
        return self._answers.row(index)

    def _fitted(self, index: int, draft: Result) -> Result:
        """The answer keeps its room in the context, and the draft loses its end."""
        row, settings = self._request.rows[index // self._samples], self._request.settings
        if settings.context is None:
            return draft
        least = row.constraint.enough_tokens() if row.constraint else 1
        wanted = row.budget // 2 if row.ends_repetition else row.budget  # by default, all the room
        answer = min(row.budget, max(least, min(wanted, settings.context // 4)))
        room = settings.context - len(row.ids) - _SEAM - answer * (not settings.encoder_decoder)
        if len(draft.token_ids) <= room:
            return draft
        decode, kept = text_tokenizer(self._tokenizer).decode, draft.token_ids[: max(room, 0)]
        return replace(draft, text=decode(kept, skip_special_tokens=True))

    def _followed(self, number: int, draft: str) -> Prompt:
        prompt, question = self._prompts[number], self._question(self._constraints[number])
        if isinstance(prompt, str) and not self._is_chat:
            return f"{prompt}\n\n{draft.strip()}\n\n{question}\n"
        chat = [message("user", prompt)] if isinstance(prompt, str) else prompt
        # Some templates refuse an empty turn.
        return [*chat, message("assistant", draft.strip() or "..."), message("user", question)]


def _question(constraint: CompiledConstraint | None) -> str:
    if constraint and constraint.calling:
        return "Now go ahead with my request."
    spec = constraint and constraint.spec
    if isinstance(spec, JsonSpec):
        outline = SchemaView(spec)
        if [*outline.members(())] == ["answer"]:
            shape = '{"answer": ...}'
            return (
                f"Now put your final answer in JSON: {shape}\nIts schema: {outline.text('answer')}"
            )
        return f"Now put your final answer in JSON that fits this schema:\n{outline.text()}"
    if isinstance(spec, ChoiceSpec):
        return f"Now give only the final answer, one of: {', '.join(spec.options)}"
    return "Now give only the final answer."


def _check(settings: Settings, constraints: Constraints, limit: Any) -> None:
    if isinstance(limit, bool) or not hasattr(limit, "__index__"):
        raise TypeError(f"reason_first is a number of tokens, such as 256; got {limit!r:.60}.")
    if limit < 0:
        raise ValueError(f"reason_first must be 0 or more, got {limit}.")
    if settings.speech:
        raise ValueError("A speech model has no turns to reason in. Leave reason_first out.")
    if any(one and one.thinking for one in constraints):
        raise ValueError("reason_first and thinking both let the model reason. Pass only one.")
