"""Findings, and how they print."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    topic: Literal["vocabulary", "eos", "placement", "kernels", "agreement", "weights", "path"]
    message: str
    #: What to do; every warning and error has one.
    remedy: str | None = None

    def __str__(self) -> str:
        line = f"{self.level:<8}{self.topic:<12}{self.message}"
        return line if self.remedy is None else f"{line}\n{'':<20}Remedy: {self.remedy}"


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """False if any finding is an error: stock generation could crash or go wrong."""
        return all(finding.level != "error" for finding in self.findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))

    # A notebook shows the repr.
    __repr__ = __str__


def abridged(names: Iterable[str]) -> str:
    """A list of module names, cut short."""
    listed = [name or "the model itself" for name in dict.fromkeys(names)]
    shown = ", ".join(listed[:2])
    return shown if len(listed) <= 2 else f"{shown} and {len(listed) - 2} more"
