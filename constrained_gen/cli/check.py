"""`constrained-gen check`: what becomes of a schema, without a model."""

from __future__ import annotations

import argparse
import warnings
from typing import Any

from constrained_gen.cli import schemas, tasks


def register(commands: Any) -> None:
    parser = commands.add_parser("check", help="say whether and how a schema is enforced")
    parser.add_argument("schema", metavar="SCHEMA", help=schemas.HELP)
    parser.add_argument("--key-order", choices=tasks.KEY_ORDERS, default=tasks.KEY_ORDER)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from constrained_gen.schema.report import report
    from constrained_gen.schema.sources import json_spec

    spec = json_spec(schemas.load(args.schema), key_order=args.key_order)
    warnings.simplefilter("ignore")  # the report says it all
    notes, shortest = report(spec)
    if shortest is not None:
        from constrained_gen.grammar.backends import compile_grammar
        from constrained_gen.vocabulary import Vocabulary

        compile_grammar(Vocabulary([b"a"]), spec, "llguidance")  # it has limits of its own
        print(f"compiles; the shortest output is {shortest[:200]}{'...' * (len(shortest) > 200)}")
    else:
        print("does not compile")
    for note in notes:
        print(f"{note.kind:<10} {note.pointer or '/'}: {note.text}")
    return int(shortest is None)
