"""Letting `generate` read its own arguments, so that they mean the same in our loop."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from constrained_gen.runtime.choosing import Policy
from constrained_gen.runtime.picking import Cuts, Greedy, Sampler

_BEFORE = ("RepetitionPenaltyLogitsProcessor",)
_AFTER = (  # these never look at the tokens
    *("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"),
    *("TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper", "LogitNormalization"),
)


class Prepared(NamedTuple):
    input_ids: Tensor
    mask: Tensor
    policy: Policy


def prepare(
    model: Any, arguments: dict[str, Any], eos: tuple[int, ...], limit: int
) -> Prepared | str:
    """What our loop needs, or why it cannot run. `arguments` has only our logits processor."""
    seen: list[Any] = []

    def look(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        seen.extend([input_ids, list(logits_processor), generation_config])
        return input_ids

    model.generate(**arguments, custom_generate=look)
    input_ids, processors, config = seen
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        return str(mode).replace("_", " ")
    ours = processors.index(arguments["logits_processor"][0])
    before, after = processors[:ours], processors[ours + 1 :]
    for found, known in ((before, _BEFORE), (after, _AFTER)):
        for processor in found:
            if type(processor) not in [getattr(transformers, name) for name in known]:
                return f"the setting behind {type(processor).__name__}"
    # Newer penalties skip padding by a table over all rows, while we show them only some.
    skips = any(getattr(one, "prompt_ignore_length", None) is not None for one in before)
    before = [type(one)(one.penalty) for one in before]
    mask = arguments["attention_mask"]
    mask = torch.repeat_interleave(mask, len(input_ids) // len(mask), dim=0)
    sampling = mode == "sample"
    picker = Sampler(after, _cuts(after), len(input_ids)) if sampling else Greedy()
    return Prepared(input_ids, mask, Policy(before, skips, picker, sampling, frozenset(eos), limit))


def _cuts(warpers: list[Any]) -> Cuts:
    names = ("temperature", "top_k", "top_p", "min_p")
    return Cuts(
        **{name: getattr(one, name) for one in warpers for name in names if hasattr(one, name)},
        only_best=any(hasattr(one, "epsilon") for one in warpers),
        none=any(isinstance(one, transformers.TypicalLogitsWarper) for one in warpers),
    )
