"""The command-line options that `benchmarks.generate` and `benchmarks.loop` share."""

import argparse
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.harness.comparison import Comparison
from benchmarks.harness.libraries import PEERS
from benchmarks.harness.models import SHAPES, load_tokenizer, random_model
from benchmarks.harness.report import environment
from benchmarks.harness.steering import steered

CHOICES = {"greedy": {"do_sample": False}, "sampling": {"do_sample": True, "top_k": 50}}


def new_parser(description, max_new_tokens):
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--shape", choices=SHAPES, help="default: llama-1b on a GPU, else smol-135m")
    add("--tokenizer", help="a folder or a Hub name; default: Llama 3's, from llama-models")
    add("--batch", type=positive, nargs="+", default=[1, 8])
    add("--choice", choices=CHOICES, nargs="+", default=["greedy"])
    add("--max-new-tokens", type=positive, default=max_new_tokens, help="sizes the static cache")
    add("--data", type=Path, help="documents in MaskBench's layout")
    add("--sets", nargs="+", help="only the entries of --data whose names start like this")
    add("--json", type=Path, help="a file for every call's figures")
    return parser


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(parser):
    arguments = parser.parse_args()
    cuda = arguments.device.type == "cuda"
    arguments.shape = arguments.shape or ("llama-1b" if cuda else "smol-135m")
    if arguments.sets and not arguments.data:
        parser.error("--sets needs --data")
    return arguments


@contextmanager
def open_comparison(arguments, paths):
    """A `Comparison` on the model that the options describe. Prints the environment."""
    device = arguments.device
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        # cuDNN attention plans anew for each unseen length, which drowns what is measured.
        torch.backends.cuda.enable_cudnn_sdp(False)
    peers = [peer for peer in PEERS if any(path.library == peer for path in paths.values())]
    print(environment(device, ["transformers", "llguidance", *peers]))
    tokenizer = load_tokenizer(arguments.tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    model = random_model(arguments.shape, tokenizer, device)
    with steered(model, max(arguments.batch), 2 * arguments.max_new_tokens + 64):
        comparison = Comparison(model, tokenizer, paths)
        yield comparison
    times = (f"{name} {seconds:.2f} s" for name, seconds in comparison.setup_seconds.items())
    print(f"\nOnce per tokenizer, imports included, and not counted above: {', '.join(times)}")
