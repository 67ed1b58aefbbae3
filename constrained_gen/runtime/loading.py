"""A model's runner: built on first use, checked against the model's own forward pass, and kept."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import OrderedDict
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from constrained_gen.errors import first_line
from constrained_gen.kernels.patching import Launcher
from constrained_gen.models.adapter import ModelAdapter, has_thresholds, module_copy
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.memory import is_out_of_memory
from constrained_gen.models.support import ModelState
from constrained_gen.models.threads import running_on
from constrained_gen.runtime.comparison import LENGTH, WIDE_LENGTH, compare
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.runtime.warm_up import warm_up

_KEPT = 4  # runners per model, as for several adapters
_SHORT_WINDOW = 8


class _Entry(NamedTuple):
    runner: ModelRunner | str  # or why there is none
    watches: list[Any]  # weak references that drop the entry when a weight's memory is freed
    tensors: list[Tensor]  # kept alive, since their ids are in the key


_entries: weakref.WeakKeyDictionary[Any, OrderedDict[Any, _Entry]] = weakref.WeakKeyDictionary()
_loading = threading.Lock()


def runner_for(state: ModelState) -> ModelRunner:
    """Raises `Unsupported`, with the reason, for a model that the runtime cannot take."""
    with _loading:
        entries = _entries.setdefault(state.model, OrderedDict())
        entry = entries.get(state.key)
        if entry is None:
            # Moving a model frees its weights' memory, and that should free our graphs too.
            forget = partial(_forget, weakref.ref(entries))
            ordinary = (one for one in state.tensors if type(one) in (Tensor, torch.nn.Parameter))
            watches = [weakref.ref(one.untyped_storage(), forget) for one in ordinary]
            # A runner would keep weights alive that the model has replaced since.
            weights = set(map(id, state.tensors))
            for key, old in list(entries.items()):
                if not weights.issuperset(map(id, old.tensors)):
                    entries.pop(key, None)
            entry = entries[state.key] = _Entry(_load(state), watches, state.tensors)
            while len(entries) > _KEPT:
                entries.popitem(last=False)
        with suppress(KeyError):  # a freed weight may have emptied it
            entries.move_to_end(state.key)
    if isinstance(entry.runner, str):
        raise Unsupported(entry.runner)
    return entry.runner


def forget_runners(model: Any) -> None:
    for module in model.modules():  # the model may be a wrapper
        _entries.pop(module, None)


def _forget(entries: weakref.ref[OrderedDict[Any, _Entry]], _: object) -> None:
    if alive := entries():
        alive.clear()


def _load(state: ModelState) -> ModelRunner | str:
    device = state.tensors[0].device
    try:
        with (
            running_on(device) if device.type != "cuda" else nullcontext(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng([]),
        ):
            if Launcher.for_this_machine().device_type != device.type:
                return _checked_runner(state, uses_triton=False)
            try:
                return _checked_runner(state, uses_triton=True)
            except Exception as error:  # Triton's compiler has errors of many kinds.
                if is_out_of_memory(error):
                    raise
                runner = _checked_runner(state, uses_triton=False)
                warnings.warn(
                    f"This model runs without our kernels and CUDA graphs, and so more slowly: "
                    f"{_describe(error)}",
                    stacklevel=2,
                )
                return runner
    except Exception as error:  # a model's own code may raise anything on packed tokens
        if is_out_of_memory(error):
            raise
        return _describe(error)


def _describe(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    cause = f"{type(error).__name__}: {first_line(error):.100}"
    return f"a forward pass that fails in our check ({cause})"


def _checked_runner(state: ModelState, uses_triton: bool) -> ModelRunner:
    """Sliding windows are too long for a quick check, so it runs on a copy with short ones."""

    def build(shortened: int | None) -> ModelRunner:
        adapter = ModelAdapter(state.model, state.autocast, shortened, uses_triton)
        return ModelRunner(adapter, uses_triton)

    config = state.model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or 0
    if 0 < context < LENGTH:
        raise Unsupported(f"a context of under {LENGTH} tokens")
    runner = build(None)
    if (runner.adapter.rope.longest or LENGTH) < LENGTH:
        raise Unsupported(runner.adapter.rope.reason)
    limits = WIDE_LENGTH if uses_triton else LENGTH, context, runner.adapter.rope.longest or 0
    length = min(one for one in limits if one > 0)
    shortened = _SHORT_WINDOW if has_thresholds(state.model) else None
    compare(build(shortened) if shortened else runner, module_copy(state.model, shortened), length)
    if uses_triton:
        warm_up(runner, length)
    return runner
