"""One model's forward passes over a paged cache."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from constrained_gen.kernels.attention.cache import KVCache, PagedAttention, Segment, position_ids
from constrained_gen.kernels.attention.torch_backend import TorchAttention
from constrained_gen.kernels.attention.triton_backend import PassEncoder, PassShape, TritonAttention
from constrained_gen.kernels.placement import pinned, to_device
from constrained_gen.models.adapter import ModelAdapter, PassInputs
from constrained_gen.models.recurrent import RowGroup, row_groups
from constrained_gen.models.vision import EmbeddedPrompt, decoder_inputs, embed_prompt
from constrained_gen.runtime.config import RuntimeConfig
from constrained_gen.runtime.cuda_graph import LARGEST_GRAPH, CudaGraphCache, padded_size
from constrained_gen.vocabulary import head_width

_FEWEST_TOKENS = 16  # that a graph is padded to; a smaller pass is no faster
_ONE_TOKEN = 0.7  # the relative cost: a CPU multiplies by one vector much faster than by two


class ModelRunner:
    """Holds no cache itself, so any number of runtimes and threads may share it."""

    def __init__(self, adapter: ModelAdapter, uses_triton: bool):
        self.adapter, self.uses_triton = adapter, uses_triton
        self.layout, self.device = adapter.layout, adapter.device
        self.identity = os.urandom(16)  # for the salt, so that no two runners share prefixes
        self.width = head_width(adapter.model)
        weights = list(adapter.model.parameters())
        self.weight_bytes = sum(weight.nbytes for weight in weights)
        self.config = RuntimeConfig.of(
            adapter.model.get_input_embeddings().weight, self.width, bool(self.layout.states)
        )
        self._encoder = PassEncoder(self.layout)
        on_gpu = self.device.type == "cuda"
        self._graphs = CudaGraphCache(self.device) if uses_triton and on_gpu else None
        self._stream = torch.cuda.default_stream(self.device) if on_gpu else None
        self._head = adapter.linear_head() or adapter.logits
        self.image_faults: dict[frozenset[str], str | None] = {}  # see `check_images`
        self._lock = threading.Lock()
        # Padding is not free where each token updates a state, or may load further experts.
        is_dense = not self.layout.states and not any(weight.ndim == 3 for weight in weights)
        self._fewest = _FEWEST_TOKENS if is_dense else 1

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for `forward`, and for all other work on its cache and its logits."""
        # A graph recorded in inference mode would make later recordings outside it fail.
        device = self.device
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode() if device.type == "cpu" else torch.no_grad())
            if device.type == "cuda" and torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
            if torch.is_autocast_enabled(device.type):
                stack.enter_context(torch.autocast(device.type, enabled=False))
            if self._stream and torch.cuda.current_stream() != self._stream:
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def cost(self, rows: int, tokens: int) -> float:
        """The relative time of a pass in which `rows` decode `tokens` in all, drafts included."""
        free = self.config.free_tokens
        if self._graphs:
            # A row costs attention over its whole context, and the host's work on it.
            return 1 + (padded_size(tokens, self._fewest) + 3 * rows) / free
        alone = tokens == 1 and self.device.type == "cpu" and free > 2
        return (1 + tokens / free) * (_ONE_TOKEN if alone else 1)

    def embed(self, inputs: Mapping[str, Any]) -> EmbeddedPrompt:
        """The embeddings of a prompt with images, from the processor's output."""
        with self._lock:
            return embed_prompt(self.adapter, inputs)

    def forward(
        self,
        cache: KVCache,
        tokens: list[int],
        segments: list[Segment],
        wanted: list[int],
        prompts: Mapping[int, EmbeddedPrompt] | None = None,
    ) -> Tensor | None:
        """The logits after the tokens at the indices `wanted`; None if there are none.

        `prompts` has the embeddings for each segment that is part of a prompt with images.
        """
        with self._lock:
            hidden = self._hidden_states(cache, tokens, segments, prompts)
            if not wanted:
                return None
            is_leading = wanted[-1] == len(wanted) - 1
            hidden = hidden[: len(wanted)] if is_leading else hidden[to_device(wanted, self.device)]
            return self._head(hidden)

    def _hidden_states(
        self,
        cache: KVCache,
        tokens: list[int],
        segments: list[Segment],
        prompts: Mapping[int, EmbeddedPrompt] | None,
    ) -> Tensor:
        count, device = len(tokens), self.device
        is_ragged = bool(self.layout.states) and count > len(segments)
        if self._graphs and not (is_ragged or prompts or count > LARGEST_GRAPH):
            size = padded_size(count, self._fewest)
            shape, meta = self._encoder.encode(cache, tokens, segments, size)
            return self._graphs.run(shape, pinned(meta), partial(self._run_encoded, shape))
        paged: PagedAttention
        if self.uses_triton:
            shape, meta = self._encoder.encode(cache, tokens, segments, count)
            paged = TritonAttention(self._encoder, shape, to_device(meta, device))
        else:
            paged = TorchAttention(cache, segments)
        ids, positions = to_device(tokens, device), to_device(position_ids(segments), device)
        groups = row_groups(segments, device) if self.layout.states else []
        embedded = (
            decoder_inputs(self.adapter, ids, positions, segments, prompts) if prompts else None
        )
        return self.adapter.hidden_states(PassInputs(ids, positions, paged, groups, embedded))

    def _run_encoded(self, shape: PassShape, meta: Tensor) -> Tensor:
        paged = TritonAttention(self._encoder, shape, meta)
        groups = [RowGroup(paged.field("state_slots"), None)]
        inputs = PassInputs(paged.field("tokens"), paged.field("position_ids"), paged, groups)
        return self.adapter.hidden_states(inputs)
