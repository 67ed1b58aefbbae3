"""Findings, and how they print."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

TopicName = Literal[
    "vocabulary", "eos", "placement", "kernels", "agreement", "weights", "path", "hardware", "speed"
]


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    topic: TopicName
    message: str
    remedy: str | None = None

    def __str__(self) -> str:
        line = f"{self.level:<8}{self.topic:<12}{self.message}"
        return line if self.remedy is None else f"{line}\n{'':<20}Remedy: {self.remedy}"


@dataclass(frozen=True)
class Topic:
    """Makes the findings of one check. Every warning and error says what to do."""

    name: TopicName

    def ok(self, message: str) -> Finding:
        return Finding("ok", self.name, message)

    def warning(self, message: str, remedy: str) -> Finding:
        return Finding("warning", self.name, message, remedy)

    def error(self, message: str, remedy: str) -> Finding:
        return Finding("error", self.name, message, remedy)

    def skipped(self, what: str) -> Finding:
        remedy = "Deal with the findings above, and run doctor again."
        return self.warning(f"{what}, since running the model is not safe.", remedy)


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


def abridged(names: Iterable[str], most: int = 2) -> str:
    """A list of module names, cut short."""
    listed = [name or "the model itself" for name in dict.fromkeys(names)]
    shown = ", ".join(listed[:most])
    return shown if len(listed) <= most else f"{shown} and {len(listed) - most} more"
