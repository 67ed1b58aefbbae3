"""Prompts in, parsed values out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from transformers import LogitsProcessorList

from constrained_gen.api import media
from constrained_gen.api import prompts as prompting
from constrained_gen.api.builders import json_schema
from constrained_gen.api.constraint import Constraint, logits_processor
from constrained_gen.api.prompts import Prompt
from constrained_gen.api.result import Result
from constrained_gen.api.settings import Settings
from constrained_gen.errors import ConstraintError, Incomplete
from constrained_gen.kernels import guard
from constrained_gen.kernels.placement import input_device
from constrained_gen.vocabulary import Stops, Vocabulary, head_width, stops, text_tokenizer

_SCHEMA_KEYWORDS = ("engine", "whitespace", "key_order", "documents")


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Prompt | Sequence[Prompt],
    constraint: Any,
    *,
    guard_kernels: bool = True,
    **kwargs: Any,
) -> Any:
    """Generate under a constraint, and return a `Result`, or a list of them for a list of prompts.

    `constraint` is a `Constraint`, anything that `json_schema` takes, or a list with one of these
    or None per prompt. With `num_return_sequences` above 1, each prompt gets a list of Results.
    Keywords of `json_schema` apply to schemas; the others go to `model.generate`.
    With a processor for `tokenizer`, messages may hold images, or `images` gives them per prompt.
    `guard_kernels=False` skips `kernels.guard(model)`.
    """
    listed, single = prompting.split(prompts)
    options = {name: kwargs.pop(name) for name in _SCHEMA_KEYWORDS if name in kwargs}
    images = kwargs.pop("images", None)
    settings = Settings(model, kwargs)
    sources = _per_prompt(constraint, len(listed))
    if not listed:
        return []
    ends = _ends(model, tokenizer, settings, sources)
    constraints = _compile(sources, model, tokenizer, ends, options)

    pad = settings.pad_token_id(text_tokenizer(tokenizer), ends.eos[0])
    side = "right" if settings.encoder_decoder else "left"
    if images is not None or media.is_in(listed):
        inputs = media.encode(media.with_images(listed, images), tokenizer, pad, side, model.dtype)
    else:
        inputs = prompting.encode(listed, tokenizer, pad, side)
    length = inputs["input_ids"].shape[1]
    budget = settings.max_new_tokens(
        length, lambda: max(c._plan().enough() if c else 1 for c in constraints)
    )

    # Ours comes last, so that it wins over the caller's bans.
    processor = logits_processor(constraints, budget)
    processors = LogitsProcessorList([*(kwargs.get("logits_processor") or ()), processor])
    if guard_kernels:
        guard(model)
    device = input_device(model)
    sequences = model.generate(
        **{name: media.moved(value, device) for name, value in inputs.items()},
        **({"tokenizer": text_tokenizer(tokenizer)} if settings.needs_tokenizer else {}),
        **settings.for_generate(
            logits_processor=processors,
            max_new_tokens=budget,
            eos_token_id=list(ends.eos),
            pad_token_id=pad,
        ),
    )

    if processor._call is None:
        raise ConstraintError(
            "The model's generate never called its logits processors, so nothing was constrained. "
            "Use one of transformers' own decoding methods."
        )
    rows = sequences[:, processor._call.prompt_length :].tolist()
    copies = len(rows) // len(listed)
    results = [
        _result(row, constraints[index // copies], tokenizer, ends)
        for index, row in enumerate(rows)
    ]
    for index, result in enumerate(results):
        if result.finish == "complete" and constraints[index // copies]:
            # With no single favourite per step, an output that just fits was likely led there.
            just_fits = len(result.token_ids) == budget and not settings.greedy
            if just_fits or processor._shaped(index // copies, result.token_ids):
                results[index] = replace(result, finish="closed")
    grouped: list[Any] = results
    if copies > 1:
        grouped = [results[start : start + copies] for start in range(0, len(rows), copies)]
        if settings.beams_run_to_the_end:
            grouped = list(map(_without_filler, grouped, constraints))
    return grouped[0] if single else grouped


def _without_filler(beams: list[Result], constraint: Constraint | None) -> list[Result]:
    """Beam search pads out its answer when too few beams finish. The finished ones are repeated."""
    if constraint is None:
        return beams
    real = [one for one in beams if one.finish != "truncated" and constraint.accepts(one.text)]
    return list(islice(cycle(real or beams), len(beams)))


def _per_prompt(constraint: Any, count: int) -> list[Any]:
    if not isinstance(constraint, list | tuple):
        return [constraint] * count
    if len(constraint) != count:
        raise ValueError(
            f"There are {len(constraint)} constraints for {count} prompts. Give one for all, or "
            "one per prompt. For a choice between strings, use choice(options, tokenizer)."
        )
    return list(constraint)


def _ends(model: Any, tokenizer: Any, settings: Settings, sources: list[Any]) -> Stops:
    """The ids that end every row. `generate` is told to stop on all of them."""
    given = settings.given("eos_token_id")
    eos = stops(tokenizer, model, given).eos
    if given is None:
        ready = (source for source in sources if isinstance(source, Constraint))
        eos = tuple(dict.fromkeys([*eos, *(t for source in ready for t in source._stops.eos)]))
    return Stops(eos, eos)


def _compile(
    sources: list[Any], model: Any, tokenizer: Any, ends: Stops, options: dict[str, Any]
) -> list[Constraint | None]:
    if options and all(source is None or isinstance(source, Constraint) for source in sources):
        raise TypeError(
            f"{', '.join(options)} cannot change a Constraint that is already built. "
            "Pass it where the Constraint is made."
        )
    vocabulary = Vocabulary.of(tokenizer)

    def compile_one(source: Any) -> Constraint | None:
        if source is None:
            return None
        if not isinstance(source, Constraint):
            return json_schema(source, tokenizer, model=model, eos_token_id=ends.eos, **options)
        if source._vocabulary is not vocabulary and source._vocabulary.tokens != vocabulary.tokens:
            raise ConstraintError(
                "The constraint was built from another tokenizer, or before tokens were added. "
                "Build it again from this one."
            )
        return Constraint(source._spec, vocabulary, source._engine, ends, head_width(model))

    distinct = {id(source): source for source in sources}
    compiled = {key: compile_one(source) for key, source in distinct.items()}
    return [compiled[id(source)] for source in sources]


def _result(row: list[int], constraint: Constraint | None, tokenizer: Any, ends: Stops) -> Result:
    end = next((index for index, token in enumerate(row) if token in ends.eos), len(row))
    ids = row[: end + 1]
    if constraint is None:
        text = text_tokenizer(tokenizer).decode(row[:end], skip_special_tokens=True)
        if end == len(row):
            return _truncated(text, ids)
        return Result(value=text, text=text, token_ids=ids, finish="complete")
    known = len(constraint._vocabulary)
    text = constraint._vocabulary.decode(t for t in row[:end] if t < known).decode(errors="ignore")
    if end == len(row):
        return _truncated(text, ids)
    try:
        return Result(value=constraint.parse(ids), text=text, token_ids=ids, finish="complete")
    except Incomplete:
        return _truncated(text, ids)
    except ConstraintError as error:
        return Result(value=None, text=text, token_ids=ids, finish="complete", error=str(error))


def _truncated(text: str, ids: list[int]) -> Result:
    error = f"Generation stopped after {len(ids)} tokens, before the output was complete."
    return Result(value=None, text=text, token_ids=ids, finish="truncated", error=error)
