"""The command line of a benchmark script, and the options that several scripts take."""

import argparse
import inspect
import sys
from pathlib import Path

import torch

from benchmarks.harness.models import SHAPES, SMOL


class Script:
    """Docstrings are the help. What a command returns is the exit status, as for `sys.exit`."""

    def __init__(self, description):
        self.parser = argparse.ArgumentParser(**_described(description))
        self._commands = None

    def main(self, *options):
        """Decorates the function of a script that has no subcommands."""
        return lambda run: _register(self.parser, run, options)

    def command(self, *options):
        """Decorates a function, which becomes the subcommand of its name."""
        if self._commands is None:
            self._commands = self.parser.add_subparsers(title="commands", required=True)

        def decorate(run):
            text = inspect.getdoc(run)
            summary = text.partition("\n")[0]
            parser = self._commands.add_parser(run.__name__, help=summary, **_described(text))
            return _register(parser, run, options)

        return decorate

    def run(self):
        arguments = self.parser.parse_args()
        sys.exit(arguments.run(arguments))


def _described(text):
    return {"description": text, "formatter_class": argparse.RawDescriptionHelpFormatter}


def _register(parser, run, options):
    for flag, settings in options:
        parser.add_argument(flag, **settings)
    parser.set_defaults(run=run)
    return run


def option(flag, help="", **settings):
    """What `add_argument` takes. The help shows the default."""
    if default := settings.get("default"):
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        help = f"{help} (default: {shown})".lstrip()
    return flag, {"help": help, **settings}


def count(flag, default, help=""):
    """A positive integer, or several if the default is a list."""
    nargs = "+" if isinstance(default, list) else None
    return option(flag, help, type=positive, nargs=nargs, default=default, metavar="N")


def some_of(flag, choices, default=None, help=""):
    """One or more of the choices, by default all."""
    return option(flag, help, choices=list(choices), nargs="+", default=default or list(choices))


def shape(default=None, help=""):
    return option("--shape", f"of the random model{help}", choices=SHAPES, default=default)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


DEVICE = option(
    "--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu"
)
MODEL = option("--model", "a folder or a Hub name", default=SMOL)
TOKENIZER = option("--tokenizer", "a folder or a Hub name (default: Llama 3's, from llama-models)")
SMOL_TOKENIZER = option("--tokenizer", "a folder or a Hub name", default=SMOL)
CASES = option("cases", "JSON Lines with `name`, `schema` and `tests`, as in MaskBench", type=Path)
PLOT = option("--plot", "a file for the plot", type=Path)
