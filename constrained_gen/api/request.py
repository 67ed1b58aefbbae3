"""One call of `generate` or `stream`, checked and compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import LogitsProcessorList

from constrained_gen.api import media, templates
from constrained_gen.api import prompts as prompting
from constrained_gen.api.builders import json_schema
from constrained_gen.api.constraint import Constraint, logits_processor
from constrained_gen.api.prompts import Chat, Prompt
from constrained_gen.api.settings import Settings
from constrained_gen.errors import ConstraintError
from constrained_gen.kernels import guard
from constrained_gen.kernels.placement import input_device
from constrained_gen.reply.spec import ReplySpec
from constrained_gen.vocabulary import Stops, Vocabulary, head_width, stops, text_tokenizer

_SCHEMA_KEYWORDS = ("engine", "whitespace", "key_order", "documents", "thinking")
_OURS_TO_SET = ("tokenize", "return_dict", "return_tensors", "padding")


class Request:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompts: Prompt | Sequence[Prompt],
        constraint: Any,
        guard_kernels: bool,
        kwargs: dict[str, Any],
    ):
        self.model, self.tokenizer, self.kwargs = model, tokenizer, kwargs
        listed, self.single = prompting.split(prompts)
        options = {name: kwargs.pop(name) for name in _SCHEMA_KEYWORDS if name in kwargs}
        images, templating = kwargs.pop("images", None), kwargs.pop("chat_template_kwargs", None)
        self.settings = settings = Settings(model, kwargs)
        sources = _per_prompt(constraint, len(listed))
        self.constraints: list[Constraint | None] = []
        if not listed:
            return
        self.ends = _ends(model, tokenizer, settings, sources)
        self.constraints = _compile(sources, model, tokenizer, self.ends, options)
        self._pad = settings.pad_token_id(text_tokenizer(tokenizer), self.ends.eos[0])
        self.inputs = self._encode(self._chats(listed, templating or {}), images)

        bound = {constraint for constraint in self.constraints if constraint}
        thinking = (one._spec.thinking for one in bound if isinstance(one._spec, ReplySpec))
        self.budget = settings.max_new_tokens(
            self.inputs["input_ids"].shape[1],
            lambda: max((one._plan().enough() for one in bound), default=1),
            max((one.max_tokens or 0 for one in thinking if one), default=0),
        )
        self.processor = logits_processor(self.constraints, self.budget)
        if guard_kernels:
            guard(model)

    def arguments(self) -> dict[str, Any]:
        """For `model.generate`."""
        # Ours comes last, so that it wins over the caller's bans.
        processors = [*(self.kwargs.get("logits_processor") or ()), self.processor]
        device, settings = input_device(self.model), self.settings
        return dict(
            **{name: media.moved(value, device) for name, value in self.inputs.items()},
            **({"tokenizer": text_tokenizer(self.tokenizer)} if settings.needs_tokenizer else {}),
            **settings.for_generate(
                logits_processor=LogitsProcessorList(processors),
                max_new_tokens=self.budget,
                eos_token_id=list(self.ends.eos),
                pad_token_id=self._pad,
            ),
        )

    def _chats(self, prompts: list[Prompt], templating: Any) -> list[Chat]:
        if not isinstance(templating, Mapping):
            raise TypeError(f"chat_template_kwargs must be a dict, got {templating!r:.60}.")
        if taken := [name for name in _OURS_TO_SET if name in templating]:
            raise TypeError(f"chat_template_kwargs cannot set {taken[0]}. Leave it out.")
        tools = {one: one.tools for one in set(self.constraints) if one}
        listed = any(tools.values()) and templates.lists_tools(self.tokenizer)
        chats = []
        for prompt, constraint in zip(prompts, self.constraints, strict=True):
            chat, spec = Chat(prompt, {}), constraint._spec if constraint else None
            if constraint and isinstance(spec, ReplySpec) and spec.calling:
                chat = prompting.with_tools(prompt, spec.calling, tools[constraint] or [], listed)
            chats.append(Chat(chat.prompt, {**chat.options, **templating}))
        return chats

    def _encode(self, chats: list[Chat], images: Any) -> dict[str, Any]:
        side = "right" if self.settings.encoder_decoder else "left"
        prompts, options = [chat.prompt for chat in chats], chats[0].options
        if images is None and not media.is_in(prompts):
            return prompting.encode(chats, self.tokenizer, self._pad, side)
        if any(chat.options != options for chat in chats):
            raise ValueError("Prompts with images share one list of tools. Make a call for each.")
        pictured = media.with_images(prompts, images)
        return media.encode(pictured, self.tokenizer, self._pad, side, self.model.dtype, **options)


def _per_prompt(constraint: Any, count: int) -> list[Any]:
    if not isinstance(constraint, list | tuple):
        return [constraint] * count
    if len(constraint) != count:
        raise ValueError(
            f"There are {len(constraint)} constraints for {count} prompts. Give one for all, or "
            "one per prompt. For a choice between strings, use choice(options, tokenizer)."
        )
    return list(constraint)


def _ends(model: Any, tokenizer: Any, settings: Settings, sources: list[Any]) -> Stops:
    """The ids that end every row. `generate` is told to stop on all of them."""
    given = settings.given("eos_token_id")
    eos = stops(tokenizer, model, given).eos
    if given is None:
        ready = (source for source in sources if isinstance(source, Constraint))
        eos = tuple(dict.fromkeys([*eos, *(t for source in ready for t in source._stops.eos)]))
    return Stops(eos, eos)


def _compile(
    sources: list[Any], model: Any, tokenizer: Any, ends: Stops, options: dict[str, Any]
) -> list[Constraint | None]:
    if options and all(source is None or isinstance(source, Constraint) for source in sources):
        raise TypeError(
            f"{', '.join(options)} cannot change a Constraint that is already built. "
            "Pass it where the Constraint is made."
        )
    vocabulary = Vocabulary.of(tokenizer)

    def compile_one(source: Any) -> Constraint | None:
        if source is None:
            return None
        if not isinstance(source, Constraint):
            return json_schema(source, tokenizer, model=model, eos_token_id=ends.eos, **options)
        if source._vocabulary is not vocabulary and source._vocabulary.tokens != vocabulary.tokens:
            raise ConstraintError(
                "The constraint was built from another tokenizer, or before tokens were added. "
                "Build it again from this one."
            )
        if source._vocabulary is not vocabulary:  # a batch shares the tables of one
            return Constraint(source._spec, vocabulary, source._engine, ends, head_width(model))
        return source._for_model(ends, head_width(model))

    distinct = {id(source): source for source in sources}
    compiled = {key: compile_one(source) for key, source in distinct.items()}
    return [compiled[id(source)] for source in sources]
