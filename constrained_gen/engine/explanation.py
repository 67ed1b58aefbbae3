"""What `Constraint.explain` returns, and how it shows in a terminal and in a notebook."""

from __future__ import annotations

import html
import os
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from constrained_gen.engine.result import Result

Kind = Literal["free", "forced", "steered"]

_ANSI = {"free": "32", "forced": "34", "steered": "33"}
# Translucent, to suit light and dark themes. The line tells kinds apart without colour.
_CSS = {
    "free": "background:#009e7333",
    "forced": "background:#0072b244;border-bottom:2px solid #0072b2",
    "steered": "background:#e69f0055;border-bottom:2px dashed #d55e00",
}
_COLUMNS = ("kind", "removed", "token", "favourite")


@dataclass(frozen=True, kw_only=True)
class Token:
    id: int
    text: str
    """A special token has its name. A character split over tokens belongs to the last of them."""
    kind: Kind
    """"forced": no other text was allowed. "steered": the budget banned the best allowed token."""
    removed: float
    """The probability of all banned tokens, before temperature, top-k and top-p."""
    favourite: str | None
    """The text of the model's most likely token, if that is another one."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation:
    result: Result
    tokens: tuple[Token, ...]

    def to_text(self, *, color: bool = False) -> str:
        """A table with a line per token."""
        rows = [_COLUMNS, *map(_cells, self.tokens)]
        width = max(len(row[2]) for row in rows)
        lines = []
        for kind, removed, text, favourite in rows:
            line = f"{kind:7}  {removed:>7}  {text:{width}}  {favourite}".rstrip()
            lines.append(f"\x1b[{_ANSI[kind]}m{line}\x1b[0m" if color and kind in _ANSI else line)
        counts = ", ".join(self._counts().values())
        return "\n".join([*lines, f"{self.result.finish}: {counts}"])

    def __repr__(self) -> str:
        is_terminal = getattr(sys.stdout, "isatty", bool)() and os.environ.get("TERM") != "dumb"
        return self.to_text(color=is_terminal and not os.environ.get("NO_COLOR"))

    def _repr_html_(self) -> str:
        text = "".join(
            _span(token.kind, _visible(token.text), _tooltip(token)) for token in self.tokens
        )
        legend = " ".join(_span(kind, count, kind) for kind, count in self._counts().items())
        head = "".join(f"<th>{column}</th>" for column in _COLUMNS)
        body = "".join(
            f'<tr style="{_CSS[token.kind]}">{_row(token)}</tr>' for token in self.tokens
        )
        # The classes keep MathJax from reading the model's dollar signs as formulas.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<pre style="white-space:pre-wrap;line-height:1.8">{text}</pre>'
            f"<p>{self.result.finish}: {legend}</p>"
            f"<details><summary>Each token</summary><table><tr>{head}</tr>{body}</table></details>"
            "</div>"
        )

    def _counts(self) -> dict[str, str]:
        counts: Counter[str] = Counter(token.kind for token in self.tokens)
        return {kind: f"{counts[kind]} {kind}" for kind in _CSS}


def _cells(token: Token) -> tuple[str, str, str, str]:
    # `repr` spells out control characters, so the model's text cannot drive the terminal.
    favourite = "" if token.favourite is None else repr(token.favourite)
    return token.kind, f"{token.removed:.1%}", repr(token.text), favourite


def _row(token: Token) -> str:
    return "".join(
        f'<td style="white-space:pre">{html.escape(cell)}</td>' for cell in _cells(token)
    )


def _tooltip(token: Token) -> str:
    kind, removed, _, favourite = _cells(token)
    return f"{kind}, {removed} removed" + (f", favourite {favourite}" if favourite else "")


def _span(kind: str, text: str, title: str) -> str:
    style = f"{_CSS[kind]};margin-right:1px"
    return f'<span style="{style}" title="{html.escape(title)}">{html.escape(text)}</span>'


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
