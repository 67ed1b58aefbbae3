"""Prompts with images, as the input of a model's text decoder.

The model's own `forward` encodes the images and puts them among the text. We stop it where it
calls its decoder, and keep what it was about to pass.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from constrained_gen.kernels.attention.cache import Segment
from constrained_gen.kernels.placement import on_device
from constrained_gen.models import attention
from constrained_gen.models.adapter import ModelAdapter
from constrained_gen.models.attention import AttentionHandler, Unsupported

_UNUSED = ("use_cache", "return_dict", "cache_position", "logits_to_keep")


class EmbeddedPrompt(NamedTuple):
    embeddings: Tensor  # tokens by features
    position_ids: Tensor | None  # axes by tokens, where images have rows and columns
    deepstack: list[Tensor]  # what Qwen3-VL adds after each of its first layers
    spans: list[tuple[int, int]]  # of tokens that all see each other
    shift: int  # position id minus position, for the tokens after the prompt


class _Reached(Exception):
    """The model has called its decoder."""


class _MaskProbe(AttentionHandler):
    """In place of a mask, gives whether each token may attend to the next one."""

    def __init__(self, length: int, device: torch.device):
        self._at = torch.arange(length - 1, device=device)

    def mask(self, mask_function: Any, local_size: int | None = None, **given: Any) -> Any:
        zero = self._at * 0
        return mask_function(zero, zero, self._at, self._at + 1)


def embed_prompt(adapter: ModelAdapter, inputs: Mapping[str, Any]) -> EmbeddedPrompt:
    """`inputs` are the processor's, for one prompt."""
    device, length, given = adapter.device, inputs["input_ids"].shape[1], dict[str, Any]()

    def stop(**kwargs: Any) -> None:
        given.update((k, v) for k, v in kwargs.items() if v is not None and v is not False)
        raise _Reached

    head_only, adapter.decoder.forward = adapter.decoder.forward, stop
    try:
        with suppress(_Reached), adapter.casting(), attention.running(_MaskProbe(length, device)):
            adapter.model(**on_device(inputs, device), use_cache=False)
    finally:
        adapter.decoder.forward = head_only

    embeddings, positions = given.pop("inputs_embeds"), given.pop("position_ids", None)
    spans = _spans(given.pop("attention_mask", None))
    is_visual = given.pop("visual_pos_masks", None)
    deepstack = [
        torch.zeros_like(embeddings[0]).index_put_((is_visual[0],), one.to(embeddings))
        for one in given.pop("deepstack_visual_embeds", ())
    ]
    if unknown := given.keys() - {*_UNUSED}:
        raise Unsupported(f"images that reach the decoder with {min(unknown)}")
    windows = [window.size for window in adapter.layout.windows if window.size]
    if embeddings.shape[1] != length or any(b - a > size for a, b in spans for size in windows):
        raise Unsupported("images of more tokens than their places, or than a window")
    if positions is None:
        return EmbeddedPrompt(embeddings[0], None, deepstack, spans, 0)
    positions = positions.reshape(-1, length).long()
    shift = int(positions[-3:].max()) + 1 - length
    return EmbeddedPrompt(embeddings[0], positions, deepstack, spans, shift)


def _spans(masks: Any) -> list[tuple[int, int]]:
    """The ranges of tokens, such as an image's, within which attention is bidirectional."""
    found = []
    for mask in masks.values() if isinstance(masks, Mapping) else [masks]:
        if mask is not None and mask.ndim == 4:
            ahead = mask[0, 0].diagonal(1)
            mask = ahead == 0 if ahead.is_floating_point() else ahead
        is_ahead = mask.tolist() if mask is not None and mask.ndim == 1 else []
        steps = enumerate(zip([False, *is_ahead], [*is_ahead, False], strict=True))
        edges = [at + before for at, (before, after) in steps if before != after]
        found.append(list(zip(edges[::2], edges[1::2], strict=True)))
    if any(spans != found[0] for spans in found):
        raise Unsupported("images that only some layers see whole")
    return found[0]


def decoder_inputs(
    adapter: ModelAdapter,
    tokens: Tensor,
    position_ids: Tensor,
    segments: list[Segment],
    prompts: Mapping[int, EmbeddedPrompt],
) -> dict[str, Any]:
    """The decoder's keywords for a pass with images. `prompts` is by the index of the segment."""
    reads, offset = [], 0
    for number, segment in enumerate(segments):
        if (prompt := prompts.get(number)) is not None:
            count = min(segment.length, len(prompt.embeddings) - segment.start)
            reads.append((prompt, slice(offset, offset + count), segment.start))
        offset += segment.length
    tokens = tokens.clone()
    for _, rows, _ in reads:
        tokens[rows] = 0  # an image's placeholder may have no embedding
    decoder: Any = adapter.decoder
    embeddings = decoder.get_input_embeddings()(tokens)
    axes = max(1 if one.position_ids is None else len(one.position_ids) for one, _, _ in reads)
    positions = position_ids.repeat(axes, 1)
    layers = max(len(one.deepstack) for one, _, _ in reads)
    deepstack = [torch.zeros_like(embeddings) for _ in range(layers)]
    for prompt, rows, start in reads:
        own = slice(start, start + rows.stop - rows.start)
        embeddings[rows] = prompt.embeddings[own]
        if prompt.position_ids is not None:
            positions[:, rows] = prompt.position_ids[:, own]
        for whole, part in zip(deepstack, prompt.deepstack, strict=False):
            whole[rows] = part[own]
    given = {"inputs_embeds": embeddings[None]}
    given["position_ids"] = positions if axes == 1 else positions[:, None]
    if not deepstack:
        return given
    everywhere = torch.ones_like(tokens, dtype=torch.bool)[None]
    return given | {"visual_pos_masks": everywhere, "deepstack_visual_embeds": deepstack}
