"""Whether the tokenizer and the model agree on the ids there are, and on which of them end text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from constrained_gen.diagnosis.report import Finding
from constrained_gen.vocabulary import eos_ids, head_width


def check_width(model: Any, tokenizer: Any) -> Iterator[Finding]:
    size, width = _size(tokenizer), head_width(model)
    rows = getattr(model.get_input_embeddings(), "num_embeddings", width)
    sizes = f"The tokenizer has {size} ids and the head {width} logits"
    if size > rows:
        yield Finding(
            "error",
            "vocabulary",
            f"{sizes}. Ids from {rows} on have no embedding, and crash a prompt that holds them.",
            f"Use the model's own tokenizer, or call model.resize_token_embeddings({size}).",
        )
    elif size > width:
        yield Finding(
            "warning",
            "vocabulary",
            f"{sizes}. Ids from {width} on cannot be generated, and crash code that allows them.",
            "Constraints leave them out; wrap a prefix_allowed_tokens_fn in cg.clamp(fn, model).",
        )
    elif size < width:
        yield Finding(
            "ok", "vocabulary", f"{sizes}. Constraints ban the {width - size} without a token."
        )
    else:
        yield Finding("ok", "vocabulary", f"{sizes}.")
    pad = getattr(getattr(model, "generation_config", None), "pad_token_id", None)
    if isinstance(pad, int) and not 0 <= pad < rows:
        yield Finding(
            "error",
            "vocabulary",
            f"The pad id {pad} has no embedding, which crashes a batch once one row has ended.",
            "Set model.generation_config.pad_token_id to the EOS id.",
        )


def check_eos(model: Any, tokenizer: Any) -> Iterator[Finding]:
    problems = list(_eos_problems(model, tokenizer))
    stops = list(eos_ids(tokenizer, model))
    yield from problems or [Finding("ok", "eos", f"Generation stops at {stops}.")]


def _eos_problems(model: Any, tokenizer: Any) -> Iterator[Finding]:
    every, width = eos_ids(tokenizer, model), head_width(model)
    stops = _ids(getattr(model, "generation_config", None))
    usable = [token for token in every if token < width]
    remedy = (
        f"Set model.generation_config.eos_token_id = {usable}."
        if usable
        else "Set model.generation_config.eos_token_id to the id that ends the model's answers."
    )
    if not every:
        yield Finding("error", "eos", "Neither model nor tokenizer has an EOS id.", remedy)
        return
    if beyond := [token for token in every if token >= width]:
        yield Finding(
            "warning" if set(stops) & set(usable) else "error",
            "eos",
            f"The EOS ids {beyond} lie beyond the head's {width} logits, so never appear.",
            remedy,
        )
    own = tokenizer.eos_token_id
    if own in usable and own not in stops:
        yield Finding(
            "error",
            "eos",
            f"The tokenizer ends text with {own} ({tokenizer.eos_token!r}), but the generation "
            f"config stops at {stops or 'nothing'}, so generation can run past the end.",
            remedy,
        )
    if ignored := [t for t in _ids(model.config.get_text_config()) if t not in every and t < width]:
        yield Finding(
            "warning",
            "eos",
            f"The model config names the EOS ids {ignored}, at which generation does not stop.",
            "If they end the model's answers, add them to model.generation_config.eos_token_id.",
        )


def _size(tokenizer: Any) -> int:
    # `len(tokenizer)` counts tokens, and ids may have gaps.
    return int(max(tokenizer.get_vocab().values())) + 1


def _ids(config: Any) -> list[int]:
    value = getattr(config, "eos_token_id", None)
    value = value.tolist() if value is not None and hasattr(value, "tolist") else value
    listed = [value] if isinstance(value, int) else list(value or ())
    return [token for token in listed if token >= 0]
