"""Turning a tokenizer's pieces into bytes.

Each family spells bytes in its own way, and class names do not tell which. So every spelling is
tried against the tokenizer's own `decode` on a sample, and the first that agrees reads the rest.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from constrained_gen.errors import ConstraintError
from constrained_gen.vocabulary.tokenizer import added_tokens, is_mistral_common, special_ids

_BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_SAMPLE = 100

# Byte-level BPE keeps printable Latin-1 and moves the other bytes to U+0100 and up, in order.
_MOVED = [b for b in range(256) if b <= 32 or 127 <= b <= 160 or b == 173]
_TO_LATIN1 = {256 + index: byte for index, byte in enumerate(_MOVED)}


def _one_byte_each(piece: str) -> bytes:
    try:
        return piece.encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _metaspace(piece: str) -> bytes:
    return piece.replace("▁", " ").encode()


def _byte_fallback(piece: str) -> bytes:
    return bytes([int(piece[3:5], 16)]) if _BYTE_PIECE.fullmatch(piece) else _metaspace(piece)


_SPELLINGS: tuple[Callable[[str], bytes], ...] = (
    _byte_level,
    _byte_fallback,
    _metaspace,
    _one_byte_each,
    str.encode,
)


def read_tokens(tokenizer: Any) -> list[bytes]:
    """The bytes of each id in the middle of a text; empty for special and unused ids."""
    added = added_tokens(tokenizer)
    pieces = _pieces(tokenizer)
    for token in special_ids(tokenizer, added):
        if 0 <= token < len(pieces):
            pieces[token] = ""
    ordinary = [token for token, piece in enumerate(pieces) if piece and token not in added]
    if not ordinary:
        ordinary = [token for token, piece in enumerate(pieces) if piece]
    if not ordinary:
        raise ConstraintError("The tokenizer has only special tokens. Check that its files loaded.")

    # Decoding after another token keeps a leading space.
    anchor = next((t for t in ordinary if len(pieces[t]) == 1 and "a" <= pieces[t] <= "z"), None)
    prefix = [ordinary[0] if anchor is None else anchor]
    skip = len(_decode(tokenizer, prefix))

    def decoded(token: int) -> str:
        return _decode(tokenizer, [*prefix, token])[skip:]

    sample = {token: decoded(token) for token in _sample(ordinary, pieces)}
    for spell in _SPELLINGS:
        if all(_agree(spell(pieces[token]), text) for token, text in sample.items()):
            tokens = [spell(piece) for piece in pieces]
            for token in added:
                if token < len(tokens) and tokens[token] and not _is_text(tokens[token]):
                    tokens[token] = _added_text(pieces[token], tokens[token])
            break
    else:
        texts = (decoded(token) if piece else "" for token, piece in enumerate(pieces))
        tokens = [b"" if "\ufffd" in text else text.encode() for text in texts]

    run = [token for token in sample if tokens[token] and _is_text(tokens[token])]
    if _decode(tokenizer, prefix + run)[skip:] != b"".join(tokens[t] for t in run).decode():
        raise ConstraintError(
            f"{type(tokenizer).__name__} decodes a token differently depending on its neighbours, "
            "so its output cannot be constrained. Use a byte-level BPE, SentencePiece or "
            "WordPiece tokenizer."
        )
    return tokens


def read_openings(tokenizer: Any, tokens: list[bytes]) -> dict[int, bytes]:
    """The ids that decode differently as the first token: SentencePiece drops its space there."""
    spaced = [token for token, data in enumerate(tokens) if data.startswith(b" ")]
    words = [token for token in spaced if _is_text(tokens[token])]
    probe = next((t for t in words if tokens[t].strip()), words[0] if words else None)
    if probe is None or _decode(tokenizer, [probe]).startswith(" "):
        return {}
    openings = {token: tokens[token][1:] for token in spaced}
    # Decoders disagree on further spaces in the first token, and WordPiece keeps its "##" there.
    joined = [t for t, data in enumerate(tokens) if data and t not in openings and _is_text(data)]
    sample = joined[:: max(1, len(joined) // _SAMPLE)]
    odd = [t for t, data in enumerate(tokens) if b" " in data[1:] and _is_text(data)]
    if any(_decode(tokenizer, [token]).startswith("##") for token in sample):
        odd += joined
    for token in odd:
        if (data := _decode(tokenizer, [token]).encode()) != tokens[token] or token in openings:
            openings[token] = data
    return openings


def _pieces(tokenizer: Any) -> list[str]:
    # Ids may have gaps, so the length alone can miss the highest ones.
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None:
        by_piece = backend.get_vocab(with_added_tokens=True)
        found = map(backend.id_to_token, range(max(by_piece.values(), default=-1) + 1))
    else:
        size = max([len(tokenizer), *(token + 1 for token in added_tokens(tokenizer))])
        found = map(lambda token: _piece(tokenizer, token), range(size))  # noqa: C417
    return [piece or "" for piece in found]


def _piece(tokenizer: Any, token: int) -> str | None:
    try:
        piece = tokenizer.convert_ids_to_tokens(token)
    except (IndexError, KeyError, ValueError):
        return None
    return piece.decode("latin-1") if isinstance(piece, bytes) else piece


def _sample(ordinary: list[int], pieces: list[str]) -> list[int]:
    """An even spread, plus the kinds of piece on which the spellings differ."""
    kinds = (
        ordinary,
        [token for token in ordinary if not pieces[token].isascii()],
        [token for token in ordinary if pieces[token].startswith(("<0x", "##"))],
    )
    return sorted({t for kind in kinds for t in kind[:: max(1, len(kind) // _SAMPLE)]})


def _decode(tokenizer: Any, ids: list[int]) -> str:
    # Otherwise mistral-common gives SentencePiece's raw pieces.
    skip = is_mistral_common(tokenizer)
    return str(tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False))


def _agree(data: bytes, text: str) -> bool:
    # Decoders differ in what they make of half a character.
    return data.decode(errors="ignore").replace("\ufffd", "") == text.replace("\ufffd", "")


def _is_text(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _added_text(piece: str, spelt: bytes) -> bytes:
    """Added tokens hold their text as it is, which a byte-level spelling would garble."""
    return spelt if _BYTE_PIECE.fullmatch(piece) else piece.encode()
