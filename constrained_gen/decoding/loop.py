"""Our own decoding loop."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from constrained_gen.decoding import graphs
from constrained_gen.decoding.choosing import Chooser, Policy, Row
from constrained_gen.decoding.drafts import NO_DRAFT, Drafter, Drafting
from constrained_gen.decoding.passes import EagerPasses, Passes
from constrained_gen.decoding.store import Layers
from constrained_gen.decoding.twin import Twin, read_prompt
from constrained_gen.integrations.call import Call

# For more rows than this, guessing takes the host longer than the passes that it saves.
_DRAFTED_ROWS = 16


# A graph recorded in inference mode would make later recordings outside it fail.
@torch.no_grad()
def decode(
    model: Any, input_ids: Tensor, mask: Tensor, call: Call, policy: Policy, drafting: Drafting
) -> Generator[list[list[int]], None, None]:
    """After each forward pass, every row's new tokens so far. Prompts are padded on the left."""
    tracked = enumerate(zip(call.tracker.cursors, call.tracker.budgets, strict=True))
    rows = [Row(number, cursor, budget, place=number) for number, (cursor, budget) in tracked]
    outputs, length = [row.tokens for row in rows], input_ids.shape[1]
    starts = (length - mask.sum(-1)).tolist()
    logits, prompt = read_prompt(model, input_ids, mask)
    drafters = [Drafter(drafting, ids[at:]) for ids, at in zip(call.prompt, starts, strict=True)]
    chooser = Chooser(policy, call, starts)
    chooser.choose(logits, rows)
    yield outputs
    if all(row.done for row in rows):
        return

    passes = _passes(model, prompt)
    try:
        while rows := [row for row in rows if not row.done]:
            drafts = [NO_DRAFT] * len(rows)
            if len(rows) <= _DRAFTED_ROWS:
                drafts = [drafters[row.number].draft(row.tokens, row.cursor) for row in rows]
            width = drafting.best_width(drafts, passes.costs(len(rows)))
            inputs = []
            for row, draft in zip(rows, drafts, strict=True):
                row.draft = draft.tokens[: width - 1]
                slots = starts[row.number], length + len(row.tokens) - 1
                filler = [0] * (width - 1 - len(row.draft))
                inputs.append([*slots, row.tokens[-1], *row.draft, *filler])
            logits, places = passes.run([row.number for row in rows], inputs)
            for row, place in zip(rows, places, strict=True):
                row.place = place
            chooser.choose(logits, rows)
            for row, draft in zip(rows, drafts, strict=True):
                drafting.note(draft, row.tokens[-row.column :])
            yield outputs
    finally:
        passes.close()


def _passes(model: Any, prompt: Layers) -> Passes:
    if prompt[0][0].is_cuda:
        return graphs.GraphPasses(graphs.shelf_of(model), prompt)
    return EagerPasses(Twin(model), prompt)
