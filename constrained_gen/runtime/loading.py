"""A model's runner: built on first use, checked against the model's own forward pass, and kept."""

from __future__ import annotations

import threading
import warnings
import weakref
from array import array
from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from constrained_gen.kernels import patch
from constrained_gen.kernels.attention.cache import ZERO_STATE, CacheSize, KVCache, Segment
from constrained_gen.kernels.fused.launchers import Launcher
from constrained_gen.models.adapter import ModelAdapter, has_thresholds, module_copy
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.support import ModelState
from constrained_gen.runtime.model_runner import ModelRunner

_KEPT = 4  # runners per model, as for several adapters
_SHORT_WINDOW = 8
# The lengths that two sequences reach in each pass of the check: chunks, a prompt beside a decoding
# row, and decoding alone, twice so that a CUDA graph is replayed.
_PASSES = ((19, 5), (28, 6), (29, 7), (30, 8))


class _Entry(NamedTuple):
    runner: ModelRunner | str  # or why there is none
    watches: list[Any]
    objects: list[Any]  # whose ids are in the key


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
            plain = (one for one in state.tensors if type(one) in (Tensor, torch.nn.Parameter))
            watches = [weakref.ref(one.untyped_storage(), forget) for one in plain]
            # A copy keeps replaced weights alive, so it goes as soon as they are seen to be gone.
            weights = set(map(id, state.tensors))
            for key, old in list(entries.items()):
                if not weights.issuperset(map(id, old.objects)):
                    entries.pop(key, None)
            entry = entries[state.key] = _Entry(_load(state), watches, state.tensors)
            while len(entries) > _KEPT:
                entries.popitem(last=False)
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
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
            if Launcher.for_this_machine().device_type != device.type:
                return _checked_runner(state, by_kernel=False)
            try:
                return _checked_runner(state, by_kernel=True)
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's compiler has errors of many kinds.
                runner = _checked_runner(state, by_kernel=False)
                warnings.warn(
                    f"This model runs without our kernels and CUDA graphs, and so more slowly: "
                    f"{_describe(error)}",
                    stacklevel=2,
                )
                return runner
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # a model's own code may raise anything on packed tokens
        return _describe(error)


def _describe(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    message = str(error).strip().partition("\n")[0]
    return f"a forward pass that fails on packed tokens ({type(error).__name__}: {message:.100})"


def _checked_runner(state: ModelState, by_kernel: bool) -> ModelRunner:
    """Real windows are too long to try, so the check runs on a copy with short ones."""

    def build(shortened: int | None) -> ModelRunner:
        adapter = ModelAdapter(state.model, state.autocast, shortened, patch if by_kernel else None)
        return ModelRunner(adapter, by_kernel)

    length, config = max(_PASSES[-1]), state.model.config.get_text_config()
    if 0 < (getattr(config, "max_position_embeddings", None) or length) < length:
        raise Unsupported(f"a context of under {length} tokens")
    runner = build(None)
    shortened = _SHORT_WINDOW if has_thresholds(state.model) else None
    _compare(build(shortened) if shortened else runner, module_copy(state.model, shortened))
    return runner


def _compare(runner: ModelRunner, reference: Any) -> None:
    length = max(_PASSES[-1])
    generator = torch.Generator().manual_seed(0)
    # From the middle of the vocabulary, since special ids sit at its ends.
    ids = torch.randint(runner.width // 4, runner.width * 3 // 4, (length,), generator=generator)
    with runner.adapter.casting():
        given = {"input_ids": ids[None].to(runner.device), "use_cache": False, "return_dict": True}
        logits = reference(**given).logits[0]
    with runner.running():
        positions, found = _paged_logits(runner, ids.tolist())
    expected = logits[positions].float()
    if not expected.isfinite().any():  # then the model itself is at fault, and rows will say so
        return
    both = expected.isfinite() | found.isfinite()
    errors = (found.float() - expected).where(both, 0).norm(dim=1) / expected.nan_to_num(
        0, 0, 0
    ).norm(dim=1)
    types = {spec.dtype for spec in runner.layout.attention} | {logits.dtype}
    if types <= {torch.float32, torch.float64} and not runner.adapter.is_quantised:
        coarse = runner.device.type == "cuda"  # where convolutions take TF32 by default
        agrees = errors.max() <= (2e-2 if coarse else 1e-3)
    else:  # rounding may send a few tokens to other experts
        agrees = errors.quantile(0.6) <= 0.1
    if not agrees:
        raise Unsupported("logits that differ from those of the model's own forward pass")


def _paged_logits(runner: ModelRunner, tokens: list[int]) -> tuple[list[int], Tensor]:
    groups, slots = len(runner.layout.windows), (ZERO_STATE + 1, ZERO_STATE + 2)
    cache = KVCache(runner.layout, CacheSize((5,) * groups, slots[-1] + 1), runner.device)
    cache.copy_states([(ZERO_STATE, slot) for slot in slots])
    tables = [[array("q", blocks)] * groups for blocks in ((3, 1), (2, 4))]
    switch = runner.adapter.rope.switch or len(tokens)
    shift = switch if len(tokens) > switch else 0
    positions, found, starts = [], [], (0, 0)
    for ends in _PASSES:
        spans = list(zip(starts, ends, strict=True))
        segments = [
            Segment(start, end - start, table, slot, shift)
            for (start, end), table, slot in zip(spans, tables, slots, strict=True)
        ]
        now = [position for span in spans for position in range(*span)]
        logits = runner.forward(cache, [tokens[at] for at in now], segments, [*range(len(now))])
        assert logits is not None
        positions += now
        found.append(logits)
        starts = ends
    return positions, torch.cat(found)
