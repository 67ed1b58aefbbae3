"""What a reader does about text that it cannot give."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from constrained_gen import limits


class Unreadable(ValueError):
    def __init__(self, name: str, cause_and_remedy: str):
        super().__init__(f"{name} {cause_and_remedy}")


def omitted(name: str, what: str, remedy: str) -> str:
    """Warns, and returns a line to stand in the text, since a warning is not stored with it."""
    warnings.warn(f"{name}: {what} was not read. {remedy}", stacklevel=2)
    return f"[Not read: {what}]"


def joined(parts: Iterable[str], name: str) -> str:
    """Stops reading as soon as the text is too long."""
    kept, length = [], 0
    for part in filter(str.strip, parts):
        kept.append(part)
        if (length := length + len(part)) > limits.SOURCE_LENGTH:
            raise Unreadable(name, f"has over {limits.SOURCE_LENGTH:,} characters. Split it.")
    return "\n\n".join(kept)
