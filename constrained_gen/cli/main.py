"""Parsing the command line, and turning failures into one line on stderr."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from constrained_gen.cli import batch, check, doctor, extract, generate, rank, serve
from constrained_gen.cli.printing import say

_COMMANDS = (generate, extract, rank, batch, serve, check, doctor)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See '{self.prog} --help'.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="constrained-gen", description="Constrained generation for transformers.")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        command.register(commands)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(str(message))
            return int(args.run(args))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"constrained-gen: error: {message}", file=sys.stderr)
        return 1
