"""Reading from a prompt whether the model is thinking."""

from __future__ import annotations

from collections.abc import Mapping

from constrained_gen.reply.layout import Mode
from constrained_gen.reply.spec import ReplySpec
from constrained_gen.tracking.plan import Prompt
from constrained_gen.vocabulary import Vocabulary


def mode_after(
    prompt: Prompt, spec: ReplySpec, vocabulary: Vocabulary, names: Mapping[int, bytes]
) -> Mode:
    if spec.thinking is None:
        return Mode.REPLYING
    turn = _last_turn(prompt, vocabulary, names, spec.turn.encode())
    start, end = spec.thinking.start.encode(), spec.thinking.end.encode()
    # Templates differ from the model, and from each other, in the line breaks around a tag.
    start, end = start.strip() or start, end.strip() or end
    rest, closed = turn, False
    while start in rest:
        _, closed_by, rest = rest.partition(start)[2].partition(end)
        if not closed_by:
            return Mode.OPEN
        closed = True
    if not closed and end.strip():  # some templates switch thinking off by the end tag alone
        _, closed_by, rest = turn.rpartition(end)
        closed = bool(closed_by)
    if not closed or rest.strip():
        return Mode.UNDECIDED
    return Mode.REPLYING if rest else Mode.CLOSED


def _last_turn(
    prompt: Prompt, vocabulary: Vocabulary, names: Mapping[int, bytes], marker: bytes
) -> bytes:
    """The text behind the last special token that is no tag, and behind the last `marker`."""
    pieces, tokens = [], vocabulary.tokens
    for token in map(int, prompt[::-1]):
        piece = (tokens[token] or names.get(token)) if 0 <= token < len(tokens) else None
        if not piece:
            break
        pieces.append(piece)
    text = b"".join(reversed(pieces))
    return text.rpartition(marker)[2] if marker else text
