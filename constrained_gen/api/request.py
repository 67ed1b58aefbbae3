"""One call of `generate` or `stream`, checked and compiled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from transformers import LogitsProcessorList

from constrained_gen.chat import media, templates
from constrained_gen.chat import prompts as prompting
from constrained_gen.chat.prompts import Chat, Prompt
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.processor import ConstraintProcessor, session_of
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels import guard
from constrained_gen.kernels.placement import input_device
from constrained_gen.vocabulary import Stops, Vocabulary, head_width, stops, text_tokenizer

SCHEMA_KEYWORDS = ("engine", "whitespace", "key_order", "documents", "thinking")
_OURS_TO_SET = ("tokenize", "return_dict", "return_tensors", "padding")


class Request:
    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        prompts: list[Prompt],
        constraints: list[CompiledConstraint | None],
        single: bool,
        guard_kernels: bool,
    ):
        model, kwargs, listed = settings.model, settings.kwargs, prompts
        self.model, self.tokenizer, self.kwargs = model, tokenizer, kwargs
        self.settings, self.single = settings, single
        images, templating = kwargs.pop("images", None), kwargs.pop("chat_template_kwargs", None)
        self.constraints: list[CompiledConstraint | None] = []
        if not listed:
            return
        self.ends = _ends(tokenizer, settings, constraints)
        vocabulary, width = Vocabulary.of(tokenizer), head_width(model)
        fitted = {one: one.for_model(vocabulary, self.ends, width) for one in {*constraints} if one}
        self.constraints = [one and fitted[one] for one in constraints]
        self._pad = settings.pad_token_id(text_tokenizer(tokenizer), self.ends.eos[0])
        self.inputs = self._encode(self._chats(listed, templating or {}), images)

        bound = {constraint for constraint in self.constraints if constraint}
        thinking = (one.thinking for one in bound)
        self.budget = settings.max_new_tokens(
            self.inputs["input_ids"].shape[1],
            lambda: max((one.enough_tokens() for one in bound), default=1),
            max((one.max_tokens or 0 for one in thinking if one), default=0),
        )
        self.processor = ConstraintProcessor(self.constraints, self.budget)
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
        listed = any(one and one.calling for one in self.constraints) and templates.lists_tools(
            self.tokenizer
        )
        chats = []
        for prompt, constraint in zip(prompts, self.constraints, strict=True):
            chat = Chat(prompt, {})
            if constraint and constraint.calling:
                chat = prompting.with_tools(
                    prompt, constraint.calling, constraint.tools or [], listed
                )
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


def built_already(keywords: Iterable[str]) -> TypeError:
    return TypeError(
        f"{', '.join(keywords)} cannot change a Constraint that is already built. "
        "Pass it where the Constraint is made."
    )


def _ends(
    tokenizer: Any, settings: Settings, constraints: list[CompiledConstraint | None]
) -> Stops:
    """The ids that end every row. `generate` is told to stop on all of them."""
    given = settings.given("eos_token_id")
    eos = stops(tokenizer, settings.model, given).eos
    if given is None:
        eos = tuple(
            dict.fromkeys([*eos, *(t for one in constraints if one for t in one.stops.eos)])
        )
    return Stops(eos, eos)


def stock_rows(request: Request, **more: Any) -> list[list[int]]:
    """Each row's new tokens, from `model.generate`."""
    sequences = request.model.generate(**request.arguments() | more)
    if (call := session_of(request.processor)) is None:
        raise ConstraintError(
            "The model's generate never called its logits processors, so nothing was constrained. "
            "Use one of transformers' own decoding methods."
        )
    rows: list[list[int]] = sequences[:, call.prompt.shape[1] :].tolist()
    return rows
