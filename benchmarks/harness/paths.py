"""The ways from prompts to tokens.

Each takes a library, the prompts, each row's compiled schema, a stopwatch for logits processors
and the keywords of `generate`. It returns the new tokens of each row.
"""

from collections.abc import Callable
from typing import NamedTuple

import constrained_gen as cg
from benchmarks.harness.steering import masked_by_xgrammar, without_drafts


class Path(NamedTuple):
    library: str  # a key of `LIBRARIES`
    generate: Callable


def with_processors(library, prompts, compiled, stopwatch, **options):
    """Stock `generate` with the library's logits processors."""
    return _stock(library, prompts, stopwatch, library.processors(compiled), **options)


def with_generate_kwargs(library, prompts, compiled, stopwatch, **options):
    """Stock `generate` with our processor and its token budget."""
    budget = options["max_new_tokens"]
    options |= compiled[0].generate_kwargs(budget)
    if len(set(compiled)) > 1:
        options["logits_processor"] = [cg.logits_processor(compiled, budget)]
    return _stock(library, prompts, stopwatch, **options)


def with_runtime(library, prompts, compiled, stopwatch, cache_implementation=None, **options):
    """`cg.generate`, which has a cache of its own."""
    results = cg.generate(library.model, library.tokenizer, prompts, compiled, **options)
    assert results[0].path == "fast", results[0].path_reason
    return [result.token_ids for result in results]


def xgrammar_on_our_runtime(library, prompts, compiled, stopwatch, **options):
    with masked_by_xgrammar(compiled, len(library.tokenizer)), without_drafts():
        return with_runtime(library, prompts, None, stopwatch, **options)


def _stock(library, prompts, stopwatch, logits_processor, **options):
    inputs = _tokenized(library.tokenizer, prompts).to(library.model.device)
    processors = stopwatch.around(logits_processor)
    output = library.model.generate(**inputs, logits_processor=processors, **options)
    return output[:, inputs["input_ids"].shape[1] :].tolist()


def _tokenized(tokenizer, prompts):
    return tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
