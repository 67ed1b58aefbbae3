"""`constrained-gen doctor`: load a model and report what would go wrong with it."""

from __future__ import annotations

import argparse
from typing import Any

import constrained_gen as cg
from constrained_gen.cli.loading import load


def register(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check a model's ids, placement and kernels")
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("--device", help="default: cuda when there is one, else cpu")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    report = cg.doctor(*load(args.model, args.device))
    print(report)
    return 0 if report.ok else 1
