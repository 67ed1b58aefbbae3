"""Our own decoding loop."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from constrained_gen.grammar import GrammarState
from constrained_gen.masks.bits import words
from constrained_gen.models.adapter import ModelAdapter
from constrained_gen.runtime.choosing import Chooser, Policy, Row
from constrained_gen.runtime.drafts import NO_DRAFT, Drafter, Drafting
from constrained_gen.runtime.graphs import GraphPasses
from constrained_gen.runtime.passes import EagerPasses, Feed, Passes

# Past some load, guessing takes the host longer than the passes that it saves. A row counts 1, and
# a grammar 3 more, since its rows share most of the work. Larger models' passes are worth more.
_PER_GRAMMAR, _LEAST_LOAD, _BYTES_PER_LOAD = 3, 80, 30_000_000

Finished = Callable[[int, list[int]], object]
"""Takes the number and the tokens of a row that has ended, while the device runs the others."""


# A graph recorded in inference mode would make later recordings outside it fail.
@torch.no_grad()
def decode(
    model: Any,
    input_ids: Tensor,
    mask: Tensor,
    states: list[GrammarState | None],
    policy: Policy,
    drafting: Drafting,
    finished: Finished,
) -> Generator[list[list[int]], None, None]:
    """After each forward pass, every row's new tokens so far. Prompts are padded on the left."""
    rows = [Row(number, state) for number, state in enumerate(states)]
    outputs, length = [row.tokens for row in rows], input_ids.shape[1]
    host = input_ids.cpu().numpy()
    size = max((state.bitmask_words for state in states if state), default=words(drafting.width))
    starts = (length - mask.sum(-1)).tolist()
    prompts = [Feed(n, at, at, host[n, at:].tolist()) for n, at in enumerate(starts)]
    with closing(_passes(model)) as passes:
        logits = passes.begin(input_ids, mask, prompts)
        drafters = [Drafter(drafting, prompt.tokens) for prompt in prompts]
        weights = sum(one.nbytes for one in model.parameters()) if len(rows) > 1 else 0
        most_load = max(_LEAST_LOAD, weights // _BYTES_PER_LOAD)
        chooser = Chooser(policy, host, size, starts)
        chooser.choose(*logits, rows)
        yield outputs
        while not all(row.done for row in rows):
            ended, rows = [row for row in rows if row.done], [row for row in rows if not row.done]
            drafts = [NO_DRAFT] * len(rows)
            grammars = {row.state.grammar for row in rows if row.state}
            if len(rows) + _PER_GRAMMAR * len(grammars) <= most_load:
                drafts = [drafters[row.number].draft(row.tokens, row.state) for row in rows]
            feeds, cost = [], partial(passes.cost, len(rows))
            for row, kept in zip(rows, drafting.trimmed(drafts, cost), strict=True):
                row.draft, slot = kept, length + len(row.tokens) - 1
                feeds.append(Feed(row.number, starts[row.number], slot, [row.tokens[-1], *kept]))
            logits = passes.run(feeds)
            for row in ended:
                finished(row.number, row.tokens)
            chooser.choose(*logits, rows)
            for row, draft in zip(rows, drafts, strict=True):
                drafting.note(draft, row.tokens[-row.column :])
            yield outputs


def _passes(model: Any) -> Passes:
    if next(model.parameters()).is_cuda:
        return GraphPasses(model)
    return EagerPasses(model, ModelAdapter(model))
