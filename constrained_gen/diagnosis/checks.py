"""`doctor`, which runs the checks in order, and its checks of the vocabulary and the path."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from constrained_gen.diagnosis.hardware import check_hardware, describe_path
from constrained_gen.diagnosis.patches import PatchInventory, check_agreement
from constrained_gen.diagnosis.placement import Placement
from constrained_gen.diagnosis.report import Finding, Report, Topic
from constrained_gen.diagnosis.weights import check_weights
from constrained_gen.kernels import guard
from constrained_gen.kernels.guarding import modules_of
from constrained_gen.kernels.placement import transformers_model
from constrained_gen.kernels.rebinding import copy_modules
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime.loading import runner_for
from constrained_gen.vocabulary import eos_ids, head_width, text_tokenizer
from constrained_gen.vocabulary.model import as_ids

_EOS = Topic("eos")
_VOCABULARY = Topic("vocabulary")
_PATH = Topic("path")


def doctor(model: nn.Module, tokenizer: Any) -> Report:
    """Checks vocabulary sizes, EOS ids, placement, fused kernels, path and speed. Print it.

    `report.ok` is false if anything would crash or corrupt generation. The model is not changed,
    and no kernel is launched where it could fail.
    """
    modules_of(model)
    tokenizer = text_tokenizer(tokenizer)
    core = transformers_model(model)
    if core is None:
        raise TypeError(f"Expected a transformers model, got {type(model).__name__}.")
    placement = Placement(core)
    inventory = PatchInventory(core)
    placed = list(placement.findings())
    can_run = all(finding.level != "error" for finding in placed)
    return Report(
        (
            *_check_width(core, tokenizer),
            *_check_eos(core, tokenizer),
            *placed,
            *inventory.findings(placement),
            *check_agreement(core, inventory, placement, can_run),
            *check_weights(core, inventory),
            *_check_path(model, core, inventory, can_run),
        )
    )


def _check_width(model: Any, tokenizer: Any) -> Iterator[Finding]:
    # `len(tokenizer)` counts tokens, and ids may have gaps.
    size, width = max(tokenizer.get_vocab().values()) + 1, head_width(model)
    rows = getattr(model.get_input_embeddings(), "num_embeddings", width)
    sizes = f"The tokenizer has {size} ids and the head {width} logits"
    if size > rows:
        yield _VOCABULARY.error(
            f"{sizes}. Ids from {rows} on have no embedding, and crash a prompt that holds them.",
            f"Use the model's own tokenizer, or call model.resize_token_embeddings({size}).",
        )
    elif size > width:
        yield _VOCABULARY.warning(
            f"{sizes}. Ids from {width} on cannot be generated, and crash code that allows them.",
            "Constraints leave them out; wrap a prefix_allowed_tokens_fn in cg.clamp(fn, model).",
        )
    elif size < width:
        yield _VOCABULARY.ok(f"{sizes}. Constraints ban the {width - size} without a token.")
    else:
        yield _VOCABULARY.ok(f"{sizes}.")
    pad = getattr(getattr(model, "generation_config", None), "pad_token_id", None)
    if isinstance(pad, int) and not 0 <= pad < rows:
        yield _VOCABULARY.error(
            f"The pad id {pad} has no embedding, which crashes a batch once one row has ended.",
            "Set model.generation_config.pad_token_id to the EOS id.",
        )


def _check_eos(model: Any, tokenizer: Any) -> Iterator[Finding]:
    problems = list(_eos_problems(model, tokenizer))
    yield from problems or [_EOS.ok(f"Generation stops at {list(eos_ids(tokenizer, model))}.")]


def _eos_problems(model: Any, tokenizer: Any) -> Iterator[Finding]:
    every, width = eos_ids(tokenizer, model), head_width(model)
    stops = _eos_of(getattr(model, "generation_config", None))
    usable = [token for token in every if token < width]
    remedy = (
        f"Set model.generation_config.eos_token_id = {usable}."
        if usable
        else "Set model.generation_config.eos_token_id to the id that ends the model's answers."
    )
    if not every:
        yield _EOS.error("Neither model nor tokenizer has an EOS id.", remedy)
        return
    if beyond := [token for token in every if token >= width]:
        message = f"The EOS ids {beyond} lie beyond the head's {width} logits, so never appear."
        can_stop = set(stops) & set(usable)
        yield _EOS.warning(message, remedy) if can_stop else _EOS.error(message, remedy)
    own = tokenizer.eos_token_id
    if own in usable and own not in stops:
        yield _EOS.error(
            f"The tokenizer ends text with {own} ({tokenizer.eos_token!r}), but the generation "
            f"config stops at {stops or 'nothing'}, so generation can run past the end.",
            remedy,
        )
    named = _eos_of(model.config.get_text_config())
    if ignored := [token for token in named if token not in every and token < width]:
        yield _EOS.warning(
            f"The model config names the EOS ids {ignored}, at which generation does not stop.",
            "If they end the model's answers, add them to model.generation_config.eos_token_id.",
        )


def _eos_of(config: Any) -> list[int]:
    return list(as_ids(getattr(config, "eos_token_id", None)))


def _check_path(
    model: nn.Module, core: Any, inventory: PatchInventory, can_run: bool
) -> Iterator[Finding]:
    runner = None
    try:
        state = inspect_model(model)
        if not can_run or inventory.out_of_reach:
            yield _PATH.skipped("The fast path was not tried")
        else:
            if inventory.third_party:  # as `cg.generate` would guard the model itself
                state = inspect_model(guard(copy_modules(state.model)))
            runner = runner_for(state)
            yield _PATH.ok(f"The model takes the fast path. It runs on {describe_path(runner)}.")
    except Unsupported as reason:
        yield _PATH.warning(
            f"The model takes stock generate, which is slower. Reason: {reason}.",
            "None is needed for valid results. docs/models.md says what the fast path needs.",
        )
    if can_run:
        yield from check_hardware(core, runner)
