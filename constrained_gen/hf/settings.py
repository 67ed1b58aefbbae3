"""The keywords of one `generate` call, read against the model's defaults."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Container, Mapping
from types import MappingProxyType
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, GenerationMixin

from constrained_gen.concurrency import cached_property
from constrained_gen.errors import BudgetTooSmall
from constrained_gen.hf import whisper
from constrained_gen.hf.adapters import virtual_tokens
from constrained_gen.hf.refusals import refuse_ensemble, refuse_other_tokenizer, refuse_paged
from constrained_gen.kernels.placement import input_device
from constrained_gen.masks.biases import take_penalties
from constrained_gen.models.length_limits import changes_with_length
from constrained_gen.vocabulary import head_width

_OPEN_CONTEXT = 32768  # the default budget of a model that states no context length
_LEAST_UNSCALED = 512  # the smallest default budget that stops where dynamic RoPE starts to scale
_IS_V4 = transformers.__version__.startswith("4.")
_TOP_K = 50  # what transformers 5 takes where no config has one
_UNSET_MAX_LENGTH = GenerationConfig().max_length
_POSITION_TABLES = ("wpe", "embed_positions", "position_embeddings")
_OWN_DRAFTS = ("assistant_early_exit", "use_mtp")  # with these, a model drafts for itself
_EXTRA_OUTPUTS = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
)


def check_can_generate(model: Any) -> None:
    if not hasattr(model, "generate"):
        raise TypeError(
            f"Expected a transformers model that can generate, got {type(model).__name__}. "
            "Load one with AutoModelForCausalLM.from_pretrained(name)."
        )


class Settings:
    """Raises for keywords that cannot be served. `kwargs` has all others but the `penalties`."""

    def __init__(self, model: Any, keywords: Mapping[str, Any]):
        check_can_generate(model)
        self.model, kwargs = model, dict(keywords)
        self.kwargs: Mapping[str, Any] = MappingProxyType(kwargs)
        self.penalties = take_penalties(kwargs)
        if self.penalties and (highest := self.penalties.ids.max(initial=0)) >= head_width(model):
            raise ValueError(
                f"logit_bias names token {highest}, and the model's ids end at "
                f"{head_width(model) - 1}. Take the ids from the model's own tokenizer."
            )
        self.encoder_decoder = bool(getattr(model.config, "is_encoder_decoder", False))
        main_input = getattr(model, "main_input_name", None)
        self.speech = self.encoder_decoder and main_input in ("input_features", "input_values")
        if whisper.is_whisper(model):
            kwargs |= whisper.checked_keywords(self.given, self.value)
        name = "cache_implementation"  # not by `value`, where transformers 4 raises its own error
        own = None if name in kwargs else getattr(model.generation_config, name, None)
        refuse_paged(self.given(name) or own)
        refuse_other_tokenizer(kwargs.get("assistant_tokenizer"))
        if kwargs.get("assistant_model") is not None or any(map(self.value, _OWN_DRAFTS)):
            refuse_ensemble(self.value("assistant_ensemble_weight"))
        for name in _EXTRA_OUTPUTS:
            if kwargs.get(name):
                raise TypeError(
                    f"A Result has no place for {name}. Call model.generate with "
                    "constraint.generate_kwargs(...) instead."
                )

    def changed(self, changes: Mapping[str, Any], without: Container[str] = ()) -> Settings:
        """A copy for another stage of the same task. The keywords are ours, so are not checked."""
        other = copy.copy(self)
        kept = {name: value for name, value in self.kwargs.items() if name not in without}
        other.kwargs = MappingProxyType({**kept, **changes})
        return other

    def given(self, name: str) -> Any:
        """The caller's value, as a keyword or in `generation_config`; None if there is none."""
        return self.kwargs.get(name, getattr(self.kwargs.get("generation_config"), name, None))

    def value(self, name: str) -> Any:
        """What `generate` would take. A keyword of None unsets the model's value."""
        if name in self.kwargs:
            return self.kwargs[name]
        value = getattr(self._config, name, None)
        return _TOP_K if name == "top_k" and value is None and not _IS_V4 else value

    @cached_property
    def _config(self) -> Any:
        """The caller's config over the model's. transformers merges them, as releases differ."""
        given, own = self.kwargs.get("generation_config"), self.model.generation_config
        prepare = getattr(self.model, "_prepare_generation_config", None)
        # transformers 4 also takes settings that were changed on `model.config`.
        if prepare is None or (given is None and not (_IS_V4 and own._from_model_config)):
            return own if given is None else given
        options = [self.kwargs.get("use_model_defaults")] if _IS_V4 else []
        return prepare(given, *options)[0]

    @property
    def beams(self) -> int:
        return self.value("num_beams") or 1

    @property
    def copies(self) -> int:
        """The outputs for each prompt."""
        return self.value("num_return_sequences") or 1

    @property
    def greedy(self) -> bool:
        return not self.value("do_sample") and self.beams == 1

    @property
    def beams_run_to_the_end(self) -> bool:
        stoppers = ("stopping_criteria", "stop_strings", "max_time")
        return self.beams > 1 and not any(map(self.value, stoppers))

    @property
    def needs_tokenizer(self) -> bool:
        return bool(self.value("stop_strings") or self.value("token_healing"))

    @cached_property
    def embeddings(self) -> float:
        """The number of ids that the model can read."""
        return getattr(self.model.get_input_embeddings(), "num_embeddings", None) or math.inf

    def pad_token_id(self, tokenizer: Any, eos: int) -> int:
        """A pad id that the model can embed; tokenizers often gain one that it cannot."""
        candidates = (
            self.given("pad_token_id"),
            self.model.generation_config.pad_token_id,
            tokenizer.pad_token_id,
            eos,
        )
        usable = (pad for pad in candidates if pad is not None and 0 <= pad < self.embeddings)
        return int(next(usable, 0))

    def speech_prompt(self, context: list[int]) -> list[int]:
        """`context`, and a placeholder for each start token that the speech model will choose."""
        start = [self.value("decoder_start_token_id") or 0]
        if (given := self.kwargs.get("prompt_ids")) is not None:
            if context:
                raise ValueError('The prompt is Whisper\'s prompt_ids. Leave it out, or pass "".')
            context = given.tolist()
        if (given := self.kwargs.get("decoder_input_ids")) is not None:
            if context:
                raise ValueError('decoder_input_ids replace the prompt. Pass "" as the prompt.')
            return start * given.shape[-1]  # type: ignore[no-any-return]
        count = whisper.start_length(self.value) if whisper.is_whisper(self.model) else 1
        return context + start * count

    def decoder_length(self, prompt_length: int) -> int:
        """How many tokens the decoder starts with."""
        return 1 if self.encoder_decoder and not self.speech else prompt_length

    def given_budget(self, prompt_length: int) -> int | None:
        """From the caller's `max_new_tokens` or `max_length`. It may exceed the context."""
        used = self.decoder_length(prompt_length)
        if (budget := self.given("max_new_tokens")) is not None:
            return budget  # type: ignore[no-any-return]
        total = self.kwargs.get("max_length", _max_length(self.kwargs.get("generation_config")))
        if total is not None and total <= used:
            raise BudgetTooSmall(
                f"max_length={total} leaves no room after a prompt of {used} tokens. "
                "Pass max_new_tokens instead."
            )
        return total and int(total - used)

    def default_budget(self, prompt_length: int) -> int:
        """The model's default budget, or else the rest of its context, which may be 0 or less."""
        used, switch = self.decoder_length(prompt_length), self.rope_switch
        room = self.context - used if self.context else _OPEN_CONTEXT
        # The runtime has no dynamic scaling, so a longer budget would force the stock path.
        if (
            switch
            and "dynamic" in map(_rope_type, self._ropes)
            and switch - used >= _LEAST_UNSCALED
        ):
            room = switch - used
        total = None if "max_length" in self.kwargs else _max_length(self.model.generation_config)
        own = self.value("max_new_tokens") or max((total or 0) - used, 0)
        return int(min(own, self.context - used) if own and self.context else own or room)

    @cached_property
    def context(self) -> int | None:
        """The most tokens that the model is made for, less an adapter's virtual ones."""
        config = self.model.config.get_text_config()
        length = getattr(config, "max_position_embeddings", None)
        if self.speech:
            length = getattr(config, "max_target_positions", length)
        if not length or length < 0:
            return None
        for rope in self._ropes:
            # With linear scaling, a config states the extended length already. Dynamic scaling and
            # YaRN are often added to a config that still states the original one.
            extends = _rope_type(rope) in ("dynamic", "yarn")
            base = rope.get("original_max_position_embeddings") or length * extends
            if extends or _rope_type(rope) == "linear":
                length = max(length, base * (rope.get("factor") or 1))
                break
        return int(length) - virtual_tokens(self.model)

    @cached_property
    def rope_switch(self) -> int | None:
        """The length past which RoPE's frequencies depend on the longest row of a batch."""
        config, name = self.model.config.get_text_config(), "original_max_position_embeddings"
        switches = [
            (_rope_type(rope) == "longrope" and (rope.get(name) or getattr(config, name, None)))
            or config.max_position_embeddings
            for rope in self._ropes
            if changes_with_length(_rope_type(rope))
        ]
        return min(switches, default=None)

    def reset_rope(self, prompt_length: int) -> None:
        """Dynamic RoPE keeps the frequencies of an earlier, longer text. One token resets it."""
        if self.rope_switch and prompt_length >= self.rope_switch:
            with torch.no_grad():
                self.model(input_ids=torch.tensor([[0]], device=input_device(self.model)))

    @cached_property
    def _ropes(self) -> list[dict[str, Any]]:
        """The parameters of RoPE, for each kind of layer."""
        config = self.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
        found = [rope, *rope.values()] if isinstance(rope, dict) else []
        return [one for one in found if isinstance(one, dict)]

    @cached_property
    def has_position_table(self) -> bool:
        """Whether positions are looked up in a table, so that one past its end would crash."""
        config = self.model.config.get_text_config()
        rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_theta", None)
        names = (name for name, _ in self.model.named_modules())
        return not rotary and any(name.endswith(_POSITION_TABLES) for name in names)

    def check_keywords(self) -> None:
        """Refuse a misspelt keyword at once, as `generate` would only when it runs."""
        config = self.model.generation_config
        own = {*inspect.signature(GenerationMixin.generate).parameters, "tokenizer"}
        others = {k: v for k, v in self.kwargs.items() if k not in own and not hasattr(config, k)}
        if others and getattr(type(self.model), "generate", None) is GenerationMixin.generate:
            self.model._validate_model_kwargs(others)

    def for_generate(self, logits_processor: Any, **ours: Any) -> dict[str, Any]:
        """The caller's keywords with ours on top."""
        kwargs = {**self.kwargs, "logits_processor": logits_processor}
        kwargs.pop("max_length", None)
        ours.setdefault("return_dict_in_generate", False)
        # transformers 4 replaces a config's neutral values by the model's.
        if kwargs.get("generation_config") is None or _IS_V4:
            return kwargs | ours
        # transformers 5 warns about keywords beside a config.
        kwargs["generation_config"] = copy.deepcopy(kwargs["generation_config"])
        for name, value in ours.items():
            kwargs.pop(name, None)
            setattr(kwargs["generation_config"], name, value)
        return kwargs


def _rope_type(rope: dict[str, Any]) -> Any:
    return rope.get("rope_type") or rope.get("type")


def _max_length(config: Any) -> int | None:
    """None if it is unset, which transformers 4 shows as 20."""
    total: int | None = getattr(config, "max_length", None)
    return None if total == _UNSET_MAX_LENGTH else total
