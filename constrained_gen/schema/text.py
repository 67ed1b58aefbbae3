"""What counts as text."""

from __future__ import annotations

from collections.abc import Iterable


def is_unicode(text: str) -> bool:
    """Whether it is free of lone surrogates, which UTF-8 lacks and so no model can write."""
    return text.encode(errors="ignore").decode() == text


def distinct_options(options: Iterable[str], caller: str, hint: str) -> list[str]:
    """The options as `str`s, each once. `hint` ends the error for one that is no string."""
    if isinstance(options, str) or not isinstance(options, Iterable):
        found = "one string" if isinstance(options, str) else f"{options!r:.60}"
        raise TypeError(f"{caller}() takes a list of strings, not {found}.")
    texts = list(options)
    if not texts:
        raise ValueError(f"{caller}() needs at least one option.")
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"{caller}() takes strings, got {text!r:.60}. {hint}")
        if not is_unicode(text):
            raise ValueError(
                f"The option {text!r} holds a lone surrogate, which no model can write."
            )
    # `str.__str__` gives the value of a string enum member, not its name.
    return list(dict.fromkeys(map(str.__str__, texts)))
