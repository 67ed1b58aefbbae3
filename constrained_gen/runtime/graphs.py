"""The forward passes of one call as CUDA graphs. Where one cannot be had, it goes on without."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from constrained_gen.models.adapter import prefill
from constrained_gen.models.kv_cache import Layers
from constrained_gen.runtime.buckets import Bucket, pass_size, shelf_of
from constrained_gen.runtime.passes import EagerPasses, Feed, Logits, free_tokens

_MOST_TOKENS = 512  # in a pass of prompts or with drafts; each one's logits stay in memory


class GraphPasses:
    def __init__(self, model: Any):
        self._model, self._shelf = model, shelf_of(model)
        self._free = free_tokens(next(model.parameters()))
        self._rows = 0
        self._contents: Layers = []  # the cache so far, wherever it is
        self._bucket: Bucket | None = None
        self._eager: EagerPasses | None = None

    def begin(self, input_ids: Tensor, mask: Tensor, prompts: list[Feed]) -> Logits:
        self._rows = len(prompts)
        short = sum(len(feed.tokens) for feed in prompts) <= _MOST_TOKENS
        if short and (found := self._replay(prompts)):
            logits, places = found
            return logits, [at + len(p.tokens) - 1 for at, p in zip(places, prompts, strict=True)]
        self._contents = []
        logits, self._contents = prefill(self._model, input_ids, mask)
        return logits, list(range(len(prompts)))

    def cost(self, rows: int, width: int, tokens: int) -> float:
        if self._eager:
            return self._eager.cost(rows, width, tokens)
        return (
            torch.inf if width > 1 and tokens > _MOST_TOKENS else 1 + pass_size(tokens) / self._free
        )

    def run(self, feeds: list[Feed]) -> Logits:
        if self._eager is None:
            if found := self._replay(feeds):
                return found
            self._eager = EagerPasses(self._model, self._shelf.twin)
            self._eager.resume(self._contents)
        return self._eager.run(feeds)

    def close(self) -> None:
        if self._bucket:
            self._shelf.put(self._bucket)
        self._bucket, self._eager, self._contents = None, None, []

    def _replay(self, feeds: list[Feed]) -> Logits | None:
        try:
            if not self._shelf.broken and (bucket := self._holding(max(f.end for f in feeds))):
                return bucket.run(feeds)
        except torch.cuda.OutOfMemoryError:
            self._shelf.clear()
        except RuntimeError as error:
            self._shelf.broken = True
            self._shelf.clear()
            warnings.warn(
                f"This model decodes without CUDA graphs, and so more slowly: {error}", stacklevel=2
            )
        self._bucket = None
        return None

    def _holding(self, span: int) -> Bucket | None:
        old = self._bucket
        if old and span <= old.capacity:
            return old
        if new := self._shelf.take(self._rows, span):
            if self._contents:
                new.load(self._contents)
            self._bucket, self._contents = new, list(new.contents)
            if old:
                self._shelf.put(old)
        return new
