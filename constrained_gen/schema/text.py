"""What counts as text."""

from __future__ import annotations


def is_unicode(text: str) -> bool:
    """Whether it is free of lone surrogates, which UTF-8 lacks and so no model can write."""
    return text.encode(errors="ignore").decode() == text
