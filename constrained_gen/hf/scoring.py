"""The log-probability of many continuations of one prompt, in bounded memory."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from constrained_gen.hf.adapters import adapter_kind, virtual_tokens
from constrained_gen.kernels.placement import input_device, on_device
from constrained_gen.models.memory import is_out_of_memory
from constrained_gen.models.support import cache_keyword, takes
from constrained_gen.models.threads import paused, running_on
from constrained_gen.vocabulary import head_width

# Limits of one forward pass: bytes of logits and of copies of the prompt's cache, and input tokens.
PASS_BYTES = 256 * 2**20
PASS_TOKENS = 2048
_SEE_ALL_TOKENS = "ALORA", "XLORA"  # adapters whose weights depend on all tokens, padding included


def log_probabilities(
    model: Any,
    prompt: list[int],
    rows: Sequence[Sequence[int]],
    eos: Sequence[int],
    inputs: Mapping[str, Any] | None = None,
) -> torch.Tensor:
    """For each row, the log-probability that it follows `prompt`, and ends with one of any `eos`.

    `inputs` are the processor's output, for a prompt with images.
    """
    with torch.no_grad(), running_on(input_device(model)):
        prepared = _ImagePrompt(model, inputs) if inputs else _prepare(model, prompt)
        totals = torch.empty(len(rows), dtype=torch.float64)
        # Longest first: little padding, and a lack of memory shows at once.
        pending = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        most, is_padded = len(rows), adapter_kind(model) not in _SEE_ALL_TOKENS
        while pending:
            with paused():
                batch = pending[: min(most, prepared.rows_per_pass(len(rows[pending[0]])))]
            if not is_padded:
                batch = [index for index in batch if len(rows[index]) == len(rows[batch[0]])]
            try:
                totals[batch] = _score(prepared, [rows[index] for index in batch], list(eos))
            except RuntimeError as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                most = len(batch) // 2
            else:
                del pending[: len(batch)]
    return totals


def _score(prepared: _Prompt, rows: list[Sequence[int]], eos: list[int]) -> torch.Tensor:
    longest = max(map(len, rows))
    # Padding on the right needs no mask, since no token sees those after it.
    ids = torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows], dtype=torch.long)
    lengths = torch.tensor([len(row) for row in rows])
    logits = prepared.logits(ids.to(prepared.device)).float()
    norms = logits.logsumexp(-1).cpu().double()
    ends = logits[:, :, eos].logsumexp(-1).cpu().double() - norms
    steps = logits[:, :-1].gather(-1, ids[..., None].to(logits.device))[..., 0].cpu().double()
    steps = (steps - norms[:, :-1]).masked_fill(torch.arange(longest) >= lengths[:, None], 0)
    return steps.sum(-1) + (ends[torch.arange(len(rows)), lengths] if eos else 0)


class _Prompt(ABC):
    """A prompt, prepared so that the model can score batches of continuations after it."""

    _row_bytes = 0  # the memory that each row takes for the prompt
    _row_tokens = 1  # the prompt tokens that each row adds to a pass

    def __init__(self, model: Any):
        self._model = model
        self.device = input_device(model)
        # The logits, their float32 copy, and the temporary of `logsumexp`.
        self._token_bytes = 12 * head_width(model)

    def rows_per_pass(self, length: int) -> int:
        by_bytes = PASS_BYTES // (self._row_bytes + (length + 1) * self._token_bytes)
        return max(1, min(by_bytes, PASS_TOKENS // (self._row_tokens + length)))

    @abstractmethod
    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        """The logits before each of `ids` and after the last: (rows, length + 1, width)."""

    def _forward(self, inputs: dict[str, Any], count: int) -> torch.Tensor:
        """The last `count` logits of a pass without a cache."""
        keep = _keep_last(self._model, count)
        logits: torch.Tensor = self._model(
            **inputs, use_cache=False, return_dict=True, **keep
        ).logits
        return logits[:, -count:]


def _prepare(model: Any, prompt: list[int]) -> _Prompt:
    """In the cheapest way that is right for the model."""
    ids, kind = torch.tensor([prompt]).to(input_device(model)), adapter_kind(model)
    if kind in ("MULTITASK_PROMPT_TUNING", "POLY"):
        raise TypeError(
            f"A {kind} adapter needs task_ids, which rank() does not take. Use generate() with "
            "choice() and task_ids=."
        )
    if getattr(model.config, "is_encoder_decoder", False):
        if getattr(model, "main_input_name", "input_ids") != "input_ids":
            raise TypeError(
                f"The model's encoder reads {model.main_input_name}, and rank() gives it text. "
                "Use generate() with choice()."
            )
        return _EncodedPrompt(model, ids)
    name = cache_keyword(model)
    # A recurrent state may take only one token at a time, or live in the model's own modules.
    is_stateful = getattr(model, "_is_stateful", False)
    if name is not None and not is_stateful and kind not in _SEE_ALL_TOKENS:
        output = model(input_ids=ids, use_cache=True, return_dict=True, **_keep_last(model, 1))
        if _has_only_keys_and_values(output.get(name)):
            # The cache holds the virtual tokens, which PEFT would put in again at every pass.
            rest = model.get_base_model() if virtual_tokens(model) else model
            return _CachedPrompt(rest, name, output[name], output.logits[:, -1:].clone())
    return _RepeatedPrompt(model, ids)


class _CachedPrompt(_Prompt):
    """One prefill, whose keys and values each row gets a copy of."""

    def __init__(self, model: Any, name: str, cache: Any, first: torch.Tensor):
        super().__init__(model)
        self._name, self._cache, self._first = name, cache, first
        states = (state for layer in cache.layers for state in (layer.keys, layer.values))
        self._row_bytes = sum(state.nbytes for state in states if state is not None)

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        first = self._first.expand(len(ids), -1, -1)
        if not ids.shape[1]:
            return first
        # These layers replace their tensors and never write to them, so shallow copies will do.
        cache = copy.copy(self._cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        cache.reorder_cache(torch.zeros(len(ids), dtype=torch.long))
        output = self._model(input_ids=ids, use_cache=True, return_dict=True, **{self._name: cache})
        return torch.cat([first, output.logits], dim=1)


class _RepeatedPrompt(_Prompt):
    """Each row reads the prompt again, which is right for any causal model."""

    def __init__(self, model: Any, prompt: torch.Tensor):
        super().__init__(model)
        self._prompt = prompt
        self._row_tokens = prompt.shape[1]
        if not _keep_last(model, 1):
            self._row_bytes = prompt.shape[1] * self._token_bytes

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        whole = torch.cat([self._prompt.expand(len(ids), -1), ids], dim=1)
        # On transformers 4, RecurrentGemma keeps the last batch's state even without a cache.
        for module in self._model.modules():
            if hasattr(module, "recurrent_states"):
                module.recurrent_states = None
        return self._forward({"input_ids": whole}, ids.shape[1] + 1)


class _ImagePrompt(_Prompt):
    """One row per pass, each with the whole prompt: model families differ in how they batch
    pixels, and in the position ids after an image."""

    def __init__(self, model: Any, inputs: Mapping[str, Any]):
        super().__init__(model)
        self._inputs = on_device(inputs, self.device)
        self._row_tokens = PASS_TOKENS

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        inputs, prompt = dict(self._inputs), self._inputs["input_ids"]
        for name, value in self._inputs.items():
            is_per_token = getattr(value, "shape", ())[:2] == prompt.shape
            if is_per_token and name.endswith(("_ids", "attention_mask")):
                # The continuation is text, so it gets the type and mask of the last token.
                last = value[:, -1:].expand(-1, ids.shape[1], *value.shape[2:])
                inputs[name] = torch.cat([value, last], dim=1)
        inputs["input_ids"] = torch.cat([prompt, ids], dim=1)
        return self._forward(inputs, ids.shape[1] + 1)


class _EncodedPrompt(_Prompt):
    """One pass of the encoder, whose states all rows share."""

    def __init__(self, model: Any, prompt: torch.Tensor):
        super().__init__(model)
        config = model.generation_config
        start = config.decoder_start_token_id
        # As in `generate`. BART and its kin force a second token before the text.
        opening = [config.bos_token_id if start is None else start, config.forced_bos_token_id]
        if opening[0] is None:
            raise ValueError(
                "The model does not say how its decoder starts. Set "
                "model.generation_config.decoder_start_token_id."
            )
        self._start = torch.tensor([[t for t in opening if t is not None]]).to(self.device)
        # Only PEFT's own forward adds the virtual tokens, and it counts rows by their prompts.
        self._prompt = prompt if virtual_tokens(model) else None
        if self._prompt is None:
            self._states = model.get_encoder()(input_ids=prompt, return_dict=True).last_hidden_state
        else:
            output = model(input_ids=prompt, decoder_input_ids=self._start, return_dict=True)
            self._states = output.encoder_last_hidden_state
        # Cross-attention computes keys and values from the states, one layer at a time.
        self._row_bytes = 4 * self._states.nbytes

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        states = self._states.expand(len(ids), -1, -1)
        prompts = {} if self._prompt is None else {"input_ids": self._prompt.expand(len(ids), -1)}
        logits: torch.Tensor = self._model(
            **prompts,
            encoder_outputs=BaseModelOutput(last_hidden_state=states),
            decoder_input_ids=torch.cat([self._start.expand(len(ids), -1), ids], dim=1),
            use_cache=False,
            return_dict=True,
        ).logits
        return logits[:, -ids.shape[1] - 1 :]


def _has_only_keys_and_values(cache: Any) -> bool:
    """Subclasses add states that we do not know."""
    kinds = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in kinds for layer in cache.layers)


def _keep_last(model: Any, count: int) -> dict[str, int]:
    return {"logits_to_keep": count} if takes(model, "logits_to_keep") else {}
