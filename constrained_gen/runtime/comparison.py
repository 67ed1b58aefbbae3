"""Checking a runner's logits against the model's own: on one short text, and on images."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from constrained_gen.errors import first_line
from constrained_gen.kernels.attention.cache import ZERO_STATE, CacheSize, KVCache, Segment
from constrained_gen.kernels.attention.triton_backend import ALWAYS_WIDE
from constrained_gen.kernels.placement import on_device
from constrained_gen.models.adapter import module_copy, probing
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.memory import is_out_of_memory
from constrained_gen.runtime.config import blocks_for
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.runtime.sequence import Images

LENGTH = 30  # of the text, at least
_FIRST_CHUNKS = (19, 5)
_DECODED = 2  # tokens that stock `generate` decodes one by one, after the prompt
_EIGHT_BITS = (torch.int8, torch.float8_e4m3fn)
WIDE_LENGTH = _FIRST_CHUNKS[0] + ALWAYS_WIDE + _DECODED  # a text whose later chunk gets wide tiles
_CHECKED = 8  # tokens at the end of a prompt with images


def compare(runner: ModelRunner, reference: Any, length: int) -> None:
    """Raises `Unsupported` if they differ. `reference` is a copy of the model, and gets hooks."""
    generator = torch.Generator().manual_seed(0)
    # From the middle of the vocabulary, since special ids sit at its ends.
    ids = torch.randint(runner.width // 4, runner.width * 3 // 4, (length,), generator=generator)
    with runner.adapter.casting(), probing(reference):
        logits = _stock_logits(reference, ids.to(runner.device))
    with runner.running():
        positions, found = _paged_logits(runner, ids.tolist())
    if not logits.isfinite().any():  # the model itself is at fault, which each row will report
        return
    expected = logits[positions].float()
    both = expected.isfinite() | found.isfinite()
    errors = (found.float() - expected).where(both, 0).norm(dim=1)
    # Errors are measured against how logits vary by position, since their mean could hide a fault.
    expected = expected.nan_to_num(0, 0, 0).where(expected > torch.finfo(logits.dtype).min, 0)
    spread, size = (expected - expected.mean(0)).norm(dim=1), expected.norm(dim=1)
    types = {spec.dtype for spec in runner.layout.attention} | {logits.dtype}
    if types <= {torch.float32, torch.float64} and not runner.adapter.is_quantised:
        coarse = runner.device.type == "cuda"  # where convolutions take TF32 by default
        agrees = bool((errors <= (2e-2 if coarse else 1e-3) * (spread + size / 20)).all())
    else:  # rounding may send a few tokens to other experts, but not most of those of one kind
        # Layers that round their inputs to 8 bits multiply other rounding errors by 4 to 6.
        has_8_bits = any(one.dtype in _EIGHT_BITS for one in reference.parameters())
        allowed = 0.6 if has_8_bits else 0.15
        is_close = errors <= allowed * spread + torch.finfo(torch.bfloat16).eps * size
        # The kinds of work: two first chunks, a later one, and decoding.
        later = length - _FIRST_CHUNKS[0] - _DECODED
        kinds = is_close.tensor_split([*accumulate((*_FIRST_CHUNKS, later))])
        agrees = all(2 * int(rows.sum()) >= len(rows) - 1 for rows in kinds)
    if not agrees:
        raise Unsupported("logits that differ from those of the model's own forward pass")


def _stock_logits(model: Any, ids: Tensor) -> Tensor:
    """The logits after each of `ids`. By `generate`, whose inputs and cache may affect them."""
    passes: list[Tensor] = []

    def keep_all(module: Any, args: Any, given: dict[str, Any]) -> None:
        if "logits_to_keep" in given:
            given["logits_to_keep"] = 0

    def force(so_far: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).index_fill(1, ids[so_far.shape[1] % len(ids)], 1)

    model.register_forward_pre_hook(keep_all, with_kwargs=True)
    model.register_forward_hook(lambda module, args, output: passes.append(output.logits[0]))
    model.generation_config = GenerationConfig(max_new_tokens=_DECODED + 1, use_cache=True)
    prompt = ids[None, :-_DECODED]
    model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        generation_config=model.generation_config,
        logits_processor=LogitsProcessorList([force]),
    )
    if list(map(len, passes[: _DECODED + 1])) != [prompt.shape[1]] + [1] * _DECODED:
        raise Unsupported("inputs that the model's generate lays out in a way of its own")
    return torch.cat(passes)[: len(ids)]


def _paged_logits(runner: ModelRunner, tokens: list[int]) -> tuple[list[int], Tensor]:
    groups, slots = len(runner.layout.windows), (ZERO_STATE + 1, ZERO_STATE + 2)
    blocks = blocks_for(len(tokens)) + 2
    cache = KVCache(runner.layout, CacheSize((blocks + 1,) * groups, slots[-1] + 1), runner.device)
    cache.copy_states([(ZERO_STATE, slot) for slot in slots])
    tables = [[array("q", own)] * groups for own in ((3, 1, *range(5, blocks + 1)), (2, 4))]
    switch = runner.adapter.rope.switch or len(tokens)
    shift = switch if len(tokens) > switch else 0
    positions, found, starts = [], [], (0, 0)
    # The lengths that two sequences reach in each pass: chunks, a prompt beside a decoding row, and
    # decoding alone, twice so that a CUDA graph is replayed.
    later = ((len(tokens) - _DECODED + n, _FIRST_CHUNKS[1] + 1 + n) for n in range(_DECODED + 1))
    for ends in (_FIRST_CHUNKS, *later):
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


def check_images(runner: ModelRunner, model: Any, images: Images) -> None:
    """Raises `Unsupported` if logits differ from the model's. Checks once per kind of input."""
    if images.kind not in runner.image_faults:
        fault = None
        try:
            with runner.running():
                _compare_images(runner, model, images.load())
        except Unsupported as error:
            fault = str(error)
        except Exception as error:  # a model's own code may raise anything
            if is_out_of_memory(error):
                raise
            fault = f"images, audio or video ({type(error).__name__}: {first_line(error):.80})"
        runner.image_faults[images.kind] = fault
    if fault := runner.image_faults[images.kind]:
        raise Unsupported(fault)


def _compare_images(runner: ModelRunner, model: Any, inputs: Mapping[str, Any]) -> None:
    if runner.adapter.rope.longest:
        raise Unsupported("images beside RoPE that changes with the length")
    prompt, tokens = runner.embed(inputs), inputs["input_ids"][0].tolist()
    blocks, groups, slot = blocks_for(len(tokens)), len(runner.layout.windows), ZERO_STATE + 1
    cache = KVCache(runner.layout, CacheSize((blocks + 1,) * groups, slot + 1), runner.device)
    cache.copy_states([(ZERO_STATE, slot)])
    tables, last = [array("q", range(1, blocks + 1))] * groups, len(tokens) - 1
    # The last token goes in as text, as those after it will.
    first = Segment(0, last, tables, slot, prompt.shift, prompt.spans)
    wanted = list(range(max(last - _CHECKED, 0), last))
    found = [
        runner.forward(cache, tokens[:last], [first], wanted, {0: prompt}),
        runner.forward(cache, tokens[last:], [Segment(last, 1, tables, slot, prompt.shift)], [0]),
    ]
    ours = torch.cat([logits for logits in found if logits is not None]).float()
    moved = on_device(inputs, runner.device)
    with runner.adapter.casting():
        logits = module_copy(model)(**moved, use_cache=False, logits_to_keep=len(ours)).logits
    theirs = logits[0, -len(ours) :].float()
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    is_exact = logits.dtype == torch.float32 and runner.device.type == "cpu"
    if not (errors.max() <= 1e-3 if is_exact else errors.median() <= 0.1):
        raise Unsupported("images that give other logits than in the model's own forward pass")
