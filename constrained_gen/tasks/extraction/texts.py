"""What `extract` is given, as texts. One that is missing or unreadable fails alone."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Set
from functools import partial
from io import IOBase
from typing import Any

from constrained_gen.documents import read_document
from constrained_gen.errors import Failure
from constrained_gen.schema.text import is_unicode

_REMEDY = "Pass a str, or a file as a pathlib.Path."


def read_texts(texts: Any, may_be_empty: bool = False) -> tuple[list[str | Failure], bool]:
    """And whether one text was given, rather than many. A str is never a file's name."""
    read = partial(_read, may_be_empty=may_be_empty)
    if isinstance(texts, str | os.PathLike) or is_missing(texts):
        return [read(texts)], True
    kind = type(texts).__name__
    if isinstance(texts, Mapping) and "role" in texts:
        texts = [texts]
    # By the class, since a Series has an attribute for each of its labels.
    is_table = any(hasattr(type(texts), name) for name in ("columns", "column_names"))
    if is_table or isinstance(texts, Mapping) or getattr(texts, "ndim", 1) > 1:
        raise TypeError(f"extract() got a whole {kind}. Pass one column, as in data['text'].")
    if isinstance(texts, Set):
        raise TypeError(f"A {kind} has no order to match results to. Pass a list, or one column.")
    if getattr(texts, "ndim", 1) == 0 and isinstance(texts.item(), str):
        return [read(texts.item())], True
    is_iterable = isinstance(texts, Iterable) or hasattr(texts, "__getitem__")
    if (
        isinstance(texts, bytes | bytearray | IOBase)
        or not is_iterable
        or not getattr(texts, "ndim", 1)
    ):
        raise TypeError(f"extract() takes a text or a list of them, got {kind}. {_REMEDY}")
    items = [one.as_py() if hasattr(one, "as_py") else one for one in texts]  # Arrow's scalars
    if any(map(_is_chat, items)) and not any(isinstance(one, str | os.PathLike) for one in items):
        raise TypeError(
            "extract() takes texts, and writes the prompt itself. For chat messages, use "
            "generate(). For rows of a table, pass one column."
        )
    return list(map(read, items)), False


def _is_chat(item: Any) -> bool:
    first = item[0] if isinstance(item, list | tuple) and item else item
    return isinstance(first, Mapping)


def is_missing(item: Any) -> bool:
    is_nan = isinstance(item, float) and item != item
    return item is None or is_nan or type(item).__name__ in ("NAType", "NaTType")


def _read(item: Any, may_be_empty: bool) -> str | Failure:
    if isinstance(item, os.PathLike):
        try:
            item = read_document(item)
        except ValueError as error:
            return Failure("bad_text", str(error))
    if is_missing(item):
        fault = f"is missing ({item}). Fill it in, or leave it out."
    elif not isinstance(item, str):
        fault = f"is of type {type(item).__name__}. {_REMEDY}"
    elif not (may_be_empty or item.replace("\ufeff", "").replace("\u200b", "").strip()):
        fault = "is empty. Fill it in, or leave it out."
    elif not is_unicode(item):
        fault = "holds half a character. Decode its file as UTF-8."
    else:
        return str(item)  # not NumPy's subclass
    return Failure("bad_text", f"The text {fault}")
