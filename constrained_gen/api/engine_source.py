"""An `LLM`'s engine, which is made anew in each process, since it has a thread."""

from __future__ import annotations

import os
import threading
from typing import Any

from constrained_gen.api.loaded import LoadedModel
from constrained_gen.engine.engine import Engine
from constrained_gen.models.threads import (
    check_usable_after_fork,
    prepare_for_forks,
    share_cores_if_worker,
)
from constrained_gen.pickles.llm import StoredLLM


class EngineSource:
    """`origin` is a pickle's contents, a model loaded by name, or a model and its tokenizer.

    A pickle's model is loaded at first use. An error while unpickling would kill a pool's worker,
    and never reach the caller.
    """

    def __init__(
        self, origin: StoredLLM | LoadedModel | tuple[Any, Any], max_memory: int | str | None
    ):
        self._origin, self._max_memory = origin, max_memory
        self._engine: Engine | None = None
        self._process, self._lock, self._is_closed = os.getpid(), threading.Lock(), False
        prepare_for_forks()

    def get(self) -> Engine:
        if self._engine and self._process == os.getpid():
            return self._engine
        with self._lock:
            if self._engine is None or self._process != os.getpid():
                self._engine, self._process = self._new_engine(), os.getpid()
            return self._engine

    def stored(self) -> StoredLLM:
        if isinstance(self._origin, StoredLLM):
            return self._origin
        if isinstance(self._origin, LoadedModel):
            return self._origin.stored(self._max_memory)
        raise TypeError(
            "An LLM that was given a model object cannot be pickled. Make it from a Hub name or a "
            "folder, as cg.LLM(name). To get a folder, save the model and its tokenizer with "
            "save_pretrained(folder)."
        )

    def close(self) -> None:
        self._is_closed = True
        if self._engine and self._process == os.getpid():
            self._engine.close()
        if isinstance(self._origin, LoadedModel):
            self._origin.release()

    def _new_engine(self) -> Engine:
        if self._engine or isinstance(self._origin, StoredLLM):  # made in another process
            share_cores_if_worker()
        if isinstance(self._origin, StoredLLM):
            self._origin = LoadedModel.restore(self._origin)
        origin = self._origin
        model, tokenizer = (
            (origin.model, origin.tokenizer) if isinstance(origin, LoadedModel) else origin
        )
        if self._engine:  # the parent's
            check_usable_after_fork(model)
        engine = Engine(model, tokenizer, self._max_memory, persistent=True)
        if self._is_closed:
            engine.close()
        return engine
