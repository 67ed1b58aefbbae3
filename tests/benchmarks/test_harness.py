"""The generate benchmark's own checks, without which its figures would mean nothing."""

import torch

from benchmarks.harness.documents import Document, invoices, take
from benchmarks.harness.race import Entrant, race
from benchmarks.harness.script import Script

CPU = torch.device("cpu")


def test_no_text_is_used_twice():
    seen = set()
    first, second = (take(invoices(seed=0, sentences=1), 20, seen) for _ in range(2))
    assert len({document.text for document in first + second}) == 40


def test_rows_that_are_invalid_or_leave_their_document_are_counted(model, tokenizer):
    schema = '{"enum": [[1, 2], "ab"]}'
    script = Script([Document(schema, text) for text in ("[1, 2]", '"ab"', "7")], tokenizer, CPU)
    entrants = [Entrant(name, model, tokenizer) for name in ("none", "constrained_gen")]
    _, laps = race(entrants, script, [script], max_new_tokens=100)
    (free,), (ours,) = laps.values()
    assert (free.followed, free.valid, free.cut) == (3, 2, False)
    assert (ours.followed, ours.valid, ours.cut) == (2, 3, False)
