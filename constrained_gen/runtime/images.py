"""What the runtime needs of a prompt with images. Video and audio go the same way."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

from constrained_gen.errors import first_line
from constrained_gen.kernels.attention.cache import ZERO_STATE, CacheSize, KVCache, Segment
from constrained_gen.models.adapter import module_copy
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.memory import is_out_of_memory
from constrained_gen.runtime.config import blocks_for
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.runtime.sequence import Images

_PLACEHOLDERS = ("image_token_id", "image_token_index", "video_token_id")
_CHECKED = 8  # tokens at the end of the prompt


def images_of(inputs: Mapping[str, Any], config: Any, load: Callable[[], Any]) -> Images:
    """`inputs` are the processor's for one prompt, and `load` gives them again."""
    digest, ids = blake2b(digest_size=16), inputs["input_ids"]
    for name, value in sorted(inputs.items()):
        if not isinstance(value, Tensor):
            digest.update(repr((name, value)).encode())
        elif value.shape != ids.shape:  # not one of the text's, which goes on to grow
            digest.update(repr((name, value.shape)).encode())
            digest.update(value.contiguous().view(-1).view(torch.uint8).numpy().data)
    marks = {getattr(config, name, None) for name in _PLACEHOLDERS}
    first = next((at for at, token in enumerate(ids[0].tolist()) if token in marks), 0)
    if not all(name.startswith("pixel_") for name, one in inputs.items() if _is_float(one)):
        first = 0  # audio has no placeholder that all models name alike
    return Images(digest.digest(), first, frozenset(inputs), load)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def check_images(runner: ModelRunner, model: Any, images: Images) -> None:
    """Raises `Unsupported` unless the first prompt of their kind gave the model's own logits."""
    if images.kind not in runner.image_faults:
        fault = None
        try:
            with runner.running():
                _compare(runner, model, images.load())
        except Unsupported as error:
            fault = str(error)
        except Exception as error:  # a model's own code may raise anything
            if is_out_of_memory(error):
                raise
            cause = first_line(error)
            fault = f"images, audio or video ({type(error).__name__}: {cause:.80})"
        runner.image_faults[images.kind] = fault
    if fault := runner.image_faults[images.kind]:
        raise Unsupported(fault)


def _compare(runner: ModelRunner, model: Any, inputs: Mapping[str, Any]) -> None:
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
    moved = {k: v.to(runner.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
    with runner.adapter.casting():
        logits = module_copy(model)(**moved, use_cache=False, logits_to_keep=len(ours)).logits
    theirs = logits[0, -len(ours) :].float()
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    is_exact = logits.dtype == torch.float32 and runner.device.type == "cpu"
    if not (errors.max() <= 1e-3 if is_exact else errors.median() <= 0.1):
        raise Unsupported("images that give other logits than in the model's own forward pass")
