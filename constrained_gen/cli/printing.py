"""Results on stdout, and all else on stderr."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator

import constrained_gen as cg
from constrained_gen.batch.task import Answer

# A terminal would obey these.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def say(message: str) -> None:
    print(f"constrained-gen: {_escaped(message)}", file=sys.stderr)


def print_result(result: cg.Result, is_json: bool, with_fields: bool, **more: str) -> None:
    """`with_fields`, as a line of a batch job has it, and with `more` keys."""
    if not result.error:
        text = result.text
        if with_fields:
            text = json.dumps(Answer.of_result(result).as_data(is_json) | more, ensure_ascii=False)
        print(_escaped(text) if sys.stdout.isatty() else text)
    _report(result)


def print_growing(results: Iterator[cg.Result]) -> None:
    shown = 0
    try:
        for result in results:
            if result.reasoning and result.text and not shown:
                say(f"reasoning: {result.reasoning}")
            print(_escaped(result.text[shown:]), end="", flush=True)
            shown = len(result.text)
    finally:
        print()
    _report(result)


def _report(result: cg.Result) -> None:
    if result.error:
        is_cut_off = result.cut_by == "budget"
        raise cg.ConstraintError(result.error + " Raise --max-new-tokens." * is_cut_off)
    if result.finish == "closed":
        repeats = result.cut_by == "repetition"
        say(f"cut short {'as it only repeated itself' if repeats else 'to fit --max-new-tokens'}")


def _escaped(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
