"""The keywords of one `generate` call, read against the model's defaults."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from constrained_gen.errors import BudgetTooSmall
from constrained_gen.hf.refusals import refuse_other_tokenizer, refuse_paged

DEFAULT_MAX_NEW_TOKENS = 512

_POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings")
_EXTRA_OUTPUTS = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
)


class Settings:
    def __init__(self, model: Any, kwargs: dict[str, Any]):
        if not hasattr(model, "generate"):
            raise TypeError(
                f"Expected a transformers model that can generate, got {type(model).__name__}. "
                "Load one with AutoModelForCausalLM.from_pretrained(name)."
            )
        self.model = model
        self.kwargs = kwargs
        self.encoder_decoder = bool(getattr(model.config, "is_encoder_decoder", False))
        refuse_paged(self.value("cache_implementation"))
        refuse_other_tokenizer(kwargs.get("assistant_tokenizer"))
        for name in _EXTRA_OUTPUTS:
            if kwargs.get(name):
                raise TypeError(
                    f"A Result has no place for {name}. GenerateSession model.generate with "
                    "constraint.generate_kwargs(...) instead."
                )

    def given(self, name: str) -> Any:
        """The caller's value, as a keyword or in `generation_config`; None if there is none."""
        value = self.kwargs.get(name)
        return getattr(self.kwargs.get("generation_config"), name, None) if value is None else value

    def value(self, name: str) -> Any:
        """The caller's value, or else the model's."""
        given = self.given(name)
        return getattr(self.model.generation_config, name, None) if given is None else given

    @property
    def greedy(self) -> bool:
        return not self.value("do_sample") and (self.value("num_beams") or 1) == 1

    @property
    def beams_run_to_the_end(self) -> bool:
        stoppers = ("stopping_criteria", "stop_strings", "max_time")
        return (self.value("num_beams") or 1) > 1 and not any(map(self.value, stoppers))

    @property
    def needs_tokenizer(self) -> bool:
        return bool(self.value("stop_strings") or self.value("token_healing"))

    def pad_token_id(self, tokenizer: Any, eos: int) -> int:
        """A pad id that the model can embed; tokenizers often gain one that it cannot."""
        rows = getattr(self.model.get_input_embeddings(), "num_embeddings", float("inf"))
        candidates = (
            self.given("pad_token_id"),
            self.model.generation_config.pad_token_id,
            tokenizer.pad_token_id,
            eos,
        )
        return next((int(pad) for pad in candidates if pad is not None and 0 <= pad < rows), 0)

    def max_new_tokens(
        self, prompt_length: int, least: Callable[[], int], thinking: int = 0
    ) -> int:
        """The budget. Without one from the caller, it is at least `least()`.

        Our own default leaves the answer its room after `thinking` tokens.
        """
        wanted = self._wanted(prompt_length, least, DEFAULT_MAX_NEW_TOKENS + thinking)
        context = _learned_positions(self.model)
        if context is None or not isinstance(wanted, int):
            return wanted
        # One position past the table is an index error, and on CUDA a fatal one.
        room = context - (1 if self.encoder_decoder else prompt_length - 1)
        if prompt_length > context:
            raise ValueError(
                f"A prompt has {prompt_length} tokens, and the model takes {context}. Shorten it."
            )
        return min(wanted, room)

    def _wanted(self, prompt_length: int, least: Callable[[], int], default: int) -> int:
        used = 1 if self.encoder_decoder else prompt_length
        if (budget := self.given("max_new_tokens")) is not None:
            return budget  # type: ignore[no-any-return]
        # transformers 4 fills in a max_length of 20, which nobody asked for.
        total = self.given("max_length")
        if total is not None and (total != 20 or "max_length" in self.kwargs):
            if total <= used:
                raise BudgetTooSmall(
                    f"max_length={total} leaves no room after a prompt of {used} tokens. "
                    "Pass max_new_tokens instead."
                )
            return int(total - used)
        default = self.model.generation_config.max_new_tokens or default
        config = self.model.config.get_text_config()
        context = getattr(config, "max_position_embeddings", None)
        return max(least(), min(default, context - used) if context else default)

    def for_generate(self, logits_processor: Any, **ours: Any) -> dict[str, Any]:
        """The caller's keywords with ours on top."""
        kwargs = {**self.kwargs, "logits_processor": logits_processor}
        kwargs.pop("max_length", None)
        ours["return_dict_in_generate"] = False
        if kwargs.get("generation_config") is None:
            return kwargs | ours
        # transformers warns about keywords beside a config.
        kwargs["generation_config"] = copy.deepcopy(kwargs["generation_config"])
        for name, value in ours.items():
            kwargs.pop(name, None)
            setattr(kwargs["generation_config"], name, value)
        return kwargs


def _learned_positions(model: Any) -> int | None:
    """How many positions the model has a table for; None if it computes them."""
    config = model.config.get_text_config()
    rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_theta", None)
    if not rotary and any(name.endswith(_POSITION_TABLES) for name, _ in model.named_modules()):
        return getattr(config, "max_position_embeddings", None)
    return None
