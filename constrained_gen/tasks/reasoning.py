"""`reason_first`: a free draft, and then the constrained answer with that draft in view."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from functools import cache

from constrained_gen.chat.building import build
from constrained_gen.chat.prompts import is_new_turn
from constrained_gen.chat.templates import ChatTemplate, message
from constrained_gen.engine.encoding import call_eos
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Event, Events, Generation, Output, mapped
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Request
from constrained_gen.engine.result import Result, Usage
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec
from constrained_gen.schema.view import SchemaView
from constrained_gen.tasks.bare_values import AnswerObjects
from constrained_gen.vocabulary import text_tokenizer

# These say when the answer ends or what it may hold, which is not meant for the draft.
_FOR_THE_ANSWER = (
    *("max_length", "min_length", "min_new_tokens", "stop_strings", "stopping_criteria"),
    *("logits_processor", "prefix_allowed_tokens_fn", "streamer"),
    *("length_penalty", "early_stopping"),
)
_SPARE_TOKENS = 8  # that a draft may gain when it is tokenized again, inside the chat template


class Reasoning:
    """Each sample has a draft of its own; beams share one."""

    def __init__(self, engine: Engine, requests: list[Request], options: GenerationOptions):
        settings, originals = options.settings, [one.constraint for one in requests]
        if settings.speech:
            raise ValueError("A speech model has no turns to reason in. Leave reason_first out.")
        if any(one and one.thinking for one in originals):
            raise ValueError("reason_first and thinking both let the model reason. Pass only one.")
        self._is_chat = has_chat_template(engine, options)
        self._objects = AnswerObjects(originals, options, self._is_chat)
        self._engine, self._options = engine, self._objects.options
        pairs = zip(requests, self._objects.constraints, strict=True)
        self._requests = [one._replace(constraint=constraint) for one, constraint in pairs]
        self._question = cache(_question)
        self._samples = 1 if settings.beams > 1 else settings.copies  # drafts for each request

        # This never runs. It checks the answer's settings before any draft is written.
        undrafted = [self._followed(one, "") for one in self._requests]
        self._undrafted = engine.generate(undrafted, self._options)
        if not is_new_turn(self._undrafted.requests[0].chat):
            raise ValueError(
                "reason_first needs a new turn to reason in. Leave it out, or end the chat with "
                "the user's message."
            )
        self._drafting = self._start_drafts()

    def generation(self) -> Generation:
        return self._undrafted._replace(events=self._events(), initial=self._initial)

    def _start_drafts(self) -> Generation:
        engine, options, settings = self._engine, self._options, self._options.settings
        eos = call_eos(engine.tokenizer, settings, self._objects.constraints)

        @cache
        def free(tools: CompiledConstraint | None) -> CompiledConstraint:
            """Text and no calls. Unlike None, it closes a thinking block that a template opens."""
            calling = tools.calling if tools else None
            shown = calling and replace(calling, tools=(), required=False)
            return build(None, engine.tokenizer, engine.model, eos, calling=shown)

        texts = [free(one if one and one.calling else None) for one in self._objects.constraints]
        # EOS, and the tags that some templates put around a reply, do not count.
        changes = {"max_new_tokens": options.reason_first + max(t.min_tokens() for t in {*texts})}
        if self._samples < settings.copies or settings.value("num_beams"):
            changes |= {"num_beams": 1, "num_return_sequences": self._samples}
        settings = settings.changed(changes, without=_FOR_THE_ANSWER)
        pairs = zip(self._requests, texts, strict=True)
        requests = [one._replace(constraint=text) for one, text in pairs]
        return engine.generate(requests, replace(options, settings=settings, top_logprobs=None))

    def _events(self) -> Events[Output]:
        options, written = self._options, dict[int, Result]()
        with closing(self._drafting.events) as events:
            for event in events:
                written |= {at: one.result for at, one in event.outputs.items()}
                shown = event.outputs.items() if options.stream else ()
                outputs = {
                    at: one._replace(result=self._initial(at, one.result)) for at, one in shown
                }
                yield Event(outputs, event.job)
        yield Event({})  # tokenizing the drafts may take long
        drafts = [self._fitted(index, written[index]) for index in range(len(written))]
        requests = [
            self._followed(self._requests[index // self._samples], draft.text)
            for index, draft in enumerate(drafts)
        ]
        if self._samples > 1:
            options = options.with_settings({"num_return_sequences": 1})
        answers = self._engine.generate(requests, options)

        def after_draft(index: int, answer: Output) -> Output:
            result = self._joined(index, drafts[index // answers.copies], answer.result)
            return answer._replace(result=result)

        yield from mapped(answers.events, after_draft)

    def _initial(self, index: int, draft: Result | None = None) -> Result:
        """An output of a stream, before its answer begins."""
        answer = replace(self._undrafted.initial(index), usage=Usage())
        return self._joined(index, draft or self._drafting.initial(index), answer)

    def _joined(self, index: int, draft: Result, answer: Result) -> Result:
        if draft.error and not answer.error:
            return replace(draft, value=None, text="", token_ids=[])
        answer = self._objects.unwrap(index // self._undrafted.copies, answer)
        return replace(answer, reasoning=draft.text, usage=draft.usage + answer.usage)

    def _fitted(self, index: int, draft: Result) -> Result:
        """Cuts off the end of a draft that would leave its answer no room in the context."""
        row, settings = self._undrafted.requests[index // self._samples], self._options.settings
        if settings.context is None:
            return draft
        least = row.constraint.enough_tokens() if row.constraint else 1
        wanted = row.budget // 2 if row.ends_repetition else row.budget  # by default, all the room
        answer = min(row.budget, max(least, min(wanted, settings.context // 4)))
        used = len(row.ids) + _SPARE_TOKENS + (0 if settings.encoder_decoder else answer)
        if len(draft.token_ids) <= (room := settings.context - used):
            return draft
        tokenizer, kept = text_tokenizer(self._engine.tokenizer), draft.token_ids[: max(room, 0)]
        return replace(draft, text=tokenizer.decode(kept, skip_special_tokens=True))

    def _followed(self, request: Request, draft: str) -> Request:
        prompt, question = request.prompt, self._question(request.constraint)
        if isinstance(prompt, str) and not self._is_chat:
            return request._replace(prompt=f"{prompt}\n\n{draft.strip()}\n\n{question}\n")
        chat = [message("user", prompt)] if isinstance(prompt, str) else prompt
        # Some templates refuse an empty turn.
        turns = message("assistant", draft.strip() or "..."), message("user", question)
        return request._replace(prompt=[*chat, *turns])


def has_chat_template(engine: Engine, options: GenerationOptions) -> bool:
    given = options.chat_template_kwargs.get("chat_template")
    return ChatTemplate(engine.tokenizer, given).owner is not None


def _question(constraint: CompiledConstraint | None) -> str:
    if constraint and constraint.calling:
        return "Now go ahead with my request."
    spec = constraint and constraint.spec
    if isinstance(spec, JsonSpec):
        view = SchemaView(spec)
        if [*view.members(())] == ["answer"]:
            shape = '{"answer": ...}'
            return f"Now put your final answer in JSON: {shape}\nIts schema: {view.text('answer')}"
        return f"Now put your final answer in JSON that fits this schema:\n{view.text()}"
    if isinstance(spec, ChoiceSpec):
        return f"Now give only the final answer, one of: {', '.join(spec.options)}"
    return "Now give only the final answer."
