"""`constrained-gen doctor`: load a model and report what would go wrong with it."""

from __future__ import annotations

import argparse
from typing import Any

import constrained_gen as cg
from constrained_gen.cli import loading


def register(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check a model's ids, placement and kernels")
    loading.add_model_options(parser, positional=True)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    tokenizer = loading.load_tokenizer(args)
    report = cg.doctor(loading.load_model(args), tokenizer)
    print(report)
    return 0 if report.ok else 1
