"""One function for each command. It takes the parsed arguments, and returns the exit status."""

from __future__ import annotations

import argparse
import atexit
import gc
import os
import signal
import socket
import sys
import warnings
from typing import Any

import constrained_gen as cg
from constrained_gen import text_files
from constrained_gen.batch.task import Task
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.cli import loading, printing
from constrained_gen.documents import read_document
from constrained_gen.grammar.backends import compile_grammar
from constrained_gen.models import pretrained
from constrained_gen.schema.lowering import report
from constrained_gen.schema.sources import json_spec
from constrained_gen.vocabulary import Vocabulary


def generate(args: argparse.Namespace) -> int:
    model, tokenizer, prompt, task = _load(args)
    loading.note_idle_seed(task, bool(model.generation_config.do_sample))
    given = model, tokenizer, prompt, task.constraint
    if sys.stdout.isatty() and not args.confidence:
        printing.print_growing(cg.stream(*given, **task.settings))
    else:
        result = cg.generate(*given, **task.settings)
        printing.print_result(result, args.schema is not None, args.confidence)
    return 0


def extract(args: argparse.Namespace) -> int:
    if args.output:
        args.input = args.file
        return batch(args)
    model, tokenizer, text, task = _load(args)
    loading.note_idle_seed(task, samples_by_default=False)
    given = model, tokenizer, text, task.constraint, task.instructions, task.examples
    result = cg.extract(*given, profile=task.profile, **task.settings)
    source, with_fields = {"source": text} if args.file else {}, args.confidence or args.profile
    printing.print_result(result, args.schema is not None, bool(with_fields), **source)
    return 0


def rank(args: argparse.Namespace) -> int:
    model, tokenizer, prompt, task = _load(args)
    for option, probability in cg.rank(model, tokenizer, prompt, task.constraint):
        print(f"{probability:.4f}\t{option}")
    return 0


def batch(args: argparse.Namespace) -> int:
    from constrained_gen.cli.batch import run  # it imports pyarrow, which other commands can spare

    return run(args)


def evaluate(args: argparse.Namespace) -> int:
    llm, labels, task = _load_with_labels(args)
    given = labels, task.constraint, task.instructions, task.examples
    with llm:
        report = llm.evaluate(*given, profile=task.profile, **task.settings)
    print(report)
    if args.output:
        report.save(args.output)
    return 0


def fit(args: argparse.Namespace) -> int:
    llm, labels, task = _load_with_labels(args)
    given = labels, task.constraint, task.instructions
    with llm:
        llm.fit(*given, max_error=args.max_error, **task.settings).save(args.output)
    return 0


def review(args: argparse.Namespace) -> int:
    from constrained_gen.cli.review import run

    _check_output(args)
    return run(args)


def serve(args: argparse.Namespace) -> int:
    """Runs until a signal comes."""
    try:
        import uvicorn  # noqa: F401
    except ImportError as error:
        raise ImportError("serve needs uvicorn. In a clone, run: pip install '.[serve]'") from error
    pretrained.quieten()  # before the imports, which may log
    from constrained_gen.server import create_app
    from constrained_gen.server.shutdown import Server

    # The address comes before the weights, so that a mistake in it shows at once.
    with _bound(args.host, args.port) as listener, _chat_llm(args) as llm:
        names = ["max_body_bytes", "max_n", "max_requests", "max_compile_seconds", "max_new_tokens"]
        names += ["served_model_name", "tool_format", "api_key", "allowed_hosts"]
        app = create_app(llm, **{name: getattr(args, name) for name in names})
        # Those about a client's schema would fill the log, and Python remembers each text.
        warnings.simplefilter("ignore", UserWarning)
        gc.freeze()  # or each full collection would walk all of torch and transformers
        atexit.register(gc.unfreeze)  # or Triton reports leaks
        # uvicorn lets requests end, and then raises the signal once more.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        listener.listen(socket.SOMAXCONN)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {args.model} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        Server(app).run([listener])
    return 0


def check(args: argparse.Namespace) -> int:
    spec = json_spec(loading.load_schema(args.schema), key_order=args.key_order)
    warnings.simplefilter("ignore")  # the report says it all
    notes, shortest = report(spec)
    if shortest is not None:
        compile_grammar(Vocabulary([b"a"]), spec, "llguidance")  # it has limits of its own
        print(f"compiles; the shortest output is {shortest[:200]}{'...' * (len(shortest) > 200)}")
    else:
        print("does not compile")
    for note in notes:
        print(f"{note.kind:<10} {note.pointer or '/'}: {note.text}")
    return int(shortest is None)


def doctor(args: argparse.Namespace) -> int:
    tokenizer = loading.load_tokenizer(args)
    findings = cg.doctor(loading.load_model(args), tokenizer)
    print(findings)
    return 0 if findings.ok else 1


def _load(args: argparse.Namespace) -> tuple[Any, Any, Any, Task]:
    """The model, its tokenizer, the one prompt and the task. The slow weights are loaded last."""
    if args.file:
        text = read_document(args.file)
    elif (text := args.input) == "-":
        text = text_files.decode(sys.stdin.buffer.read() if sys.stdin else b"", "standard input")
        if not text.strip():
            raise ValueError(
                f"Standard input is empty. Pipe the {args.noun} in, or pass it in place of -."
            )
    tokenizer = loading.load_tokenizer(args)
    task = loading.build_task(args, tokenizer)
    return loading.load_model(args), tokenizer, task.prompt(text), task


def _load_with_labels(args: argparse.Namespace) -> tuple[cg.LLM, cg.LabelFile, Task]:
    if args.output:
        _check_output(args)
    labels = cg.LabelFile(args.input, args.column, args.sheet, args.header_line, args.encoding)
    tokenizer = loading.load_tokenizer(args)
    task = loading.build_task(args, tokenizer)
    loading.note_idle_seed(task, samples_by_default=False)
    return cg.LLM(loading.load_model(args), tokenizer), labels, task


def _check_output(args: argparse.Namespace) -> None:
    """Before the slow work, and so that no input is written over."""
    output, suffix = args.output, ".json" if args.command == "fit" else ".html"
    if output.suffix.lower() != suffix or output.is_dir():
        raise ValueError(f"--output must be a file whose name ends in {suffix}.")
    if not output.parent.is_dir():
        raise OSError(f"The folder {output.parent} does not exist. Make it, or change --output.")
    for given in filter(os.path.exists, filter(None, [args.input, args.schema])):
        if output.exists() and output.samefile(given):
            raise ValueError(f"--output would write over {given}. Choose another name.")


def _bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so clients are refused and not kept waiting while the model loads."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # there it would bind a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Pass another --host or --port."
        ) from error
    return listener


def _chat_llm(args: argparse.Namespace) -> cg.LLM:
    tokenizer = pretrained.load_processor(args.model, args.revision)
    if ChatTemplate(tokenizer).owner is None:
        raise ValueError(f"{args.model} has no chat template. Serve a model that is made for chat.")
    llm = cg.LLM(loading.load_model(args), tokenizer, max_memory=args.max_memory)
    # The first call builds tables and imports libraries, which no client should wait for.
    llm.generate("Is ice cold?", {"type": "boolean"})
    return llm
