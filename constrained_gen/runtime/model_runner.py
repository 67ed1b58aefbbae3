"""One model's forward passes over a paged cache."""

from __future__ import annotations

import os
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from constrained_gen.kernels.attention.cache import KVCache, PagedAttention, Segment, position_ids
from constrained_gen.kernels.attention.torch_backend import TorchAttention
from constrained_gen.kernels.attention.triton_backend import PassEncoder, TritonAttention
from constrained_gen.kernels.libraries import is_current
from constrained_gen.kernels.placement import AsyncCopy, pinned, to_device
from constrained_gen.models.adapter import ModelAdapter, PassInputs
from constrained_gen.models.recurrent import RowGroup, row_groups
from constrained_gen.models.support import ModelState, weights_checksum
from constrained_gen.models.threads import running_on
from constrained_gen.models.vision import EmbeddedPrompt, decoder_inputs, embed_prompt
from constrained_gen.runtime.config import RuntimeConfig
from constrained_gen.runtime.cuda_graph import LARGEST_GRAPH, CudaGraphCache, padded_size
from constrained_gen.vocabulary import head_width

_FEWEST_TOKENS = 8  # that a graph is padded to
_CHEAP_TOKENS = 16  # a pass of so many takes only a few percent longer than one of a single token
# A pass of so many tokens is mostly prompts, and at most one in so many gets logits. The last layer
# need not finish the others.
_MOSTLY_PROMPTS, _ONE_WANTED_IN = 1024, 4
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
        embeddings = adapter.model.get_input_embeddings().weight
        self.config = RuntimeConfig.of(
            embeddings, self.width, self.weight_bytes, adapter.needs_row_groups
        )
        self._last_token = len(embeddings) - 1
        on_gpu = self.device.type == "cuda"
        self._graphs = CudaGraphCache(self.device) if uses_triton and on_gpu else None
        self._stream = torch.cuda.default_stream(self.device) if on_gpu else None
        linear = adapter.linear_head()
        self._head: Callable[[Tensor], Tensor] = linear or adapter.logits
        # For so few tokens, the logits of all cost no more, and their graph takes the head too.
        self._most_with_head = _CHEAP_TOKENS if linear else 0
        self.image_faults: dict[frozenset[str], str | None] = {}  # see `check_images`
        self._lock = threading.Lock()
        # Padding is not free where each token updates a state, or may load further experts.
        has_experts = any(one.ndim == 3 and one.shape[1] > 1 for one in weights)
        pads = not (adapter.needs_row_groups or has_experts)
        self._fewest, self._cheap = (_FEWEST_TOKENS, _CHEAP_TOKENS) if pads else (1, 1)

    @cached_property
    def _encoder(self) -> PassEncoder:
        """Made on first use, since it needs Triton."""
        return PassEncoder(self.layout, self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for `forward`, and for all other work on its cache and its logits."""
        # A graph recorded in inference mode would make later recordings outside it fail.
        device = self.device
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode() if device.type == "cpu" else torch.no_grad())
            if device.type != "cuda":
                stack.enter_context(running_on(device))
            if device.type != "cpu" and torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
            if torch.is_autocast_enabled(device.type):
                stack.enter_context(torch.autocast(device.type, enabled=False))
            if self._stream and not (
                is_current(device) and torch.cuda.current_stream(device.index) == self._stream
            ):
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def cost(self, rows: int, tokens: int, has_prompts: bool = False) -> float:
        """The relative time of a pass in which `rows` decode `tokens` in all, drafts included.

        If prompts fill the rest of it, each token takes the place of one of theirs.
        """
        free, own = self.config.free_tokens, self.config.row_tokens * rows
        if self._graphs and has_prompts:
            return (tokens + own) / free
        if self._graphs:
            return 1 + (padded_size(tokens, self._cheap) + own) / free
        alone = tokens == 1 and self.device.type == "cpu" and free > 2
        return (1 + tokens / free) * (_ONE_TOKEN if alone else 1)

    def checksum(self, state: ModelState) -> AsyncCopy:
        """Of the weights as they are now, which packed copies then follow.

        A graph spares the host a launch for each weight.
        """
        if self._graphs is None or self._stream is None:
            with running_on(self.device):
                sums = weights_checksum(state)
                if self.adapter.packed:
                    self.adapter.packed.verify(state, sums)
                return AsyncCopy(sums)
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with self.running(), self._lock:
            sums = self._graphs.run("checksum", pinned([0]), lambda _: weights_checksum(state))
            return AsyncCopy(sums)

    def embed(self, inputs: Mapping[str, Any]) -> EmbeddedPrompt:
        """The embeddings of a prompt with images, from the processor's output."""
        with self._lock:
            return embed_prompt(self.adapter, inputs)

    def forward(
        self,
        cache: KVCache,
        tokens: list[int] | Tensor,
        segments: list[Segment],
        wanted: list[int],
        prompts: Mapping[int, EmbeddedPrompt] | None = None,
    ) -> Tensor | None:
        """The logits after the tokens at the indices `wanted`; None if there are none.

        `prompts` has the embeddings for each segment that is part of a prompt with images.
        `tokens` on the device may be any numbers, and are clamped to ids that have an embedding.
        """
        count = len(tokens)
        is_ragged = self.adapter.needs_row_groups and count > len(segments)
        picked = tokens.clamp(0, self._last_token) if isinstance(tokens, Tensor) else None
        known = [0] * count if isinstance(tokens, Tensor) else tokens
        with self._lock:
            if self._graphs and not (is_ragged or prompts or count > LARGEST_GRAPH):
                size = padded_size(count, self._fewest)
                few = size // _ONE_WANTED_IN if size >= _MOSTLY_PROMPTS else 0
                kept = few if self.adapter.last_layer and len(wanted) <= few else 0
                meta = self._encoder.encode(cache, known, segments, size, wanted if kept else ())
                given = _on_host(meta)
                if picked is not None:
                    given = given.to(self.device, non_blocking=True)
                    start = self._encoder.at("tokens", size)
                    given[start : start + count] = picked
                run = partial(self._run_encoded, size, kept)
                found = self._graphs.run((size, kept), given, run)
                # The next pass writes over a graph's output.
                head = Tensor.clone if size <= self._most_with_head else self._head
            else:
                found = self._hidden_states(cache, known, picked, segments, prompts)
                head = self._head
            if not wanted:
                return None
            is_leading = len(found) < count or wanted[-1] == len(wanted) - 1
            rows = found[: len(wanted)] if is_leading else found[to_device(wanted, self.device)]
            return head(rows)

    def _hidden_states(
        self,
        cache: KVCache,
        known: list[int],
        picked: Tensor | None,
        segments: list[Segment],
        prompts: Mapping[int, EmbeddedPrompt] | None,
    ) -> Tensor:
        count, device = len(known), self.device
        paged: PagedAttention
        if self.uses_triton:
            meta = self._encoder.encode(cache, known, segments, count)
            paged = TritonAttention(self._encoder, count, to_device(meta, device))
        else:
            paged = TorchAttention(cache, segments)
        ids = to_device(known, device) if picked is None else picked
        positions = to_device(position_ids(segments), device)
        groups = row_groups(segments, device) if self.adapter.needs_row_groups else []
        embedded = (
            decoder_inputs(self.adapter, ids, positions, segments, prompts) if prompts else None
        )
        return self.adapter.hidden_states(PassInputs(ids, positions, paged, groups, embedded))

    def _run_encoded(self, size: int, kept: int, meta: Tensor) -> Tensor:
        paged = TritonAttention(self._encoder, size, meta)
        groups = [RowGroup(paged.field("state_slots"), None)]
        inputs = PassInputs(paged.field("tokens"), paged.field("position_ids"), paged, groups)
        hidden = self.adapter.hidden_states(inputs, paged.field("wanted")[:kept] if kept else None)
        return self._head(hidden) if size <= self._most_with_head else hidden


def _on_host(numbers: array[int]) -> Tensor:
    """CUDA copies up to 64 KB without waiting for the GPU, also from memory that is not pinned."""
    if len(numbers) > 2**13:
        return pinned(numbers)
    return torch.frombuffer(numbers, dtype=torch.int64)
