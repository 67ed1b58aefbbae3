"""transformers' continuous batching under a constraint.

It runs the forward pass, the processors and sampling as one CUDA graph, where no Python runs. A
mask needs the last token, and near the budget the scores too. So the graph ends at the logits
here, and transformers' processors and sampler run after it, with ours among them.
"""

from __future__ import annotations

import copy
import inspect
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint, GrammarState, fill_bitmasks
from constrained_gen.hf.adapters import adapter_kind, virtual_tokens
from constrained_gen.hf.processor import check_budget
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.masks.scores import best_allowed
from constrained_gen.vocabulary import head_width

_OLDEST = (5, 17)


def generate_batch(
    constraint: CompiledConstraint, model: Any, inputs: Any, budget: int, kwargs: dict[str, Any]
) -> Any:
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise ConstraintError(
            "Constraining generate_batch needs transformers 5.17 or later. Upgrade it, or use "
            "constrained_gen.generate, which batches continuously too."
        )
    check_budget([constraint], budget)
    owner = _owner(model)
    kwargs = _keywords(owner, kwargs, list(constraint.stops.eos))
    mask = _RequestMasks(constraint, budget, head_width(owner))

    def init_manager(**options: Any) -> Any:
        manager = type(owner).init_continuous_batching(view, **options)
        _sample_after_the_graph(manager, mask)
        return manager

    # A shallow copy takes our overrides, so that the caller's model stays as it is.
    view = copy.copy(owner)
    view._cached_continuous_batching_manager = None
    view._get_logits_processor = partial(owner._get_logits_processor, logits_processor=[mask])
    view.init_continuous_batching = init_manager
    training = {module: module.training for module in owner.modules()}
    attention = owner.config._attn_implementation
    try:
        outputs = view.generate_batch(inputs, max_new_tokens=budget, **kwargs)
    finally:
        for module, flag in training.items():
            module.training = flag
        if owner.config._attn_implementation != attention:
            owner.set_attn_implementation(attention)
    if mask.error:  # transformers only logs what its thread raises
        raise mask.error
    return outputs


def _owner(model: Any) -> Any:
    """The model beneath wrappers such as PEFT's, which pass the method on."""
    if (method := getattr(model, "generate_batch", None)) is None:
        raise TypeError(f"Expected a model that has generate_batch, got {type(model).__name__}.")
    kind = adapter_kind(model)
    if virtual_tokens(model) or kind in ("ALORA", "XLORA", "POLY"):
        raise ConstraintError(
            f"generate_batch would skip the {kind} adapter. Use constrained_gen.generate."
        )
    return method.__self__


def _keywords(model: Any, given: dict[str, Any], eos: list[int]) -> dict[str, Any]:
    """`generate_batch` drops settings that are given as keywords, so they go into its config."""
    named = inspect.signature(model.generate_batch).parameters
    kwargs = {name: value for name, value in given.items() if name in named}
    if kwargs.get("persistent_manager"):
        raise TypeError("A persistent_manager would keep the constraint. Leave it out.")
    if "eos_token_id" in given:
        raise TypeError("Pass eos_token_id where the Constraint is made.")
    config = copy.deepcopy(kwargs.get("generation_config") or model.generation_config)
    settings = {name: value for name, value in given.items() if name not in named}
    if unknown := config.update(**settings, eos_token_id=eos):
        raise TypeError(f"generate_batch does not take {', '.join(unknown)}.")
    for name in ("num_beams", "stop_strings"):
        if getattr(config, name) not in (None, 1):
            raise TypeError(f"generate_batch ignores {name}. Use constrained_gen.generate.")
    return kwargs | {"generation_config": config}


class _RequestMasks:
    """A logits processor for the `requests` that get a token in this step."""

    supports_continuous_batching = True

    def __init__(self, constraint: CompiledConstraint, budget: int, width: int):
        self._constraint, self._budget, self.width = constraint, budget, width
        self._states: dict[str, tuple[Any, GrammarState]] = {}
        self.requests: list[Any] = []
        self.error: Exception | None = None

    def __call__(self, last_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self.requests:  # transformers is measuring its memory
            return scores
        # Not by its status: a preempted request is marked as finished, and must keep its state.
        eos = set(self._constraint.stops.eos)
        self._states = {
            name: (request, state)
            for name, (request, state) in self._states.items()
            if eos.isdisjoint(request.generated_tokens[-1:]) and request.error is None
        }
        # With async batching, a request does not yet hold the token that the model has just read.
        is_ahead = [
            one.position_offset > len(one.initial_tokens) + len(one.generated_tokens)
            for one in self.requests
        ]
        last = last_tokens.tolist() if any(is_ahead) else []
        states = [
            self._follow(request, [last[row]] if is_ahead[row] else [])
            for row, request in enumerate(self.requests)
        ]
        mask = host_mask(len(states), max(one.bitmask_words for one in states), scores.device)
        fill_bitmasks(states, mask.numpy(), partial(best_allowed, scores))
        return apply_mask(scores, mask)

    def _follow(self, request: Any, pending: list[int]) -> GrammarState:
        # A preempted request comes back with its output as part of its prompt.
        start = request._true_initial_tokens or len(request.initial_tokens)
        tokens = request.initial_tokens[start:] + request.generated_tokens + pending
        if known := self._states.get(request.request_id):
            state = known[1]
        else:
            prompt = request.initial_tokens[:start]
            (state,) = self._constraint.new_states([prompt], self._budget, self.width)
        self._states[request.request_id] = request, state
        while state.tokens != tokens[: len(state.tokens)]:
            state.rollback(1)
        for token in tokens[len(state.tokens) :]:
            state.append(token)
        return state


def _sample_after_the_graph(manager: Any, mask: _RequestMasks) -> None:
    """Changes only objects of this manager, which ends with the call."""
    create = getattr(manager, "_get_batch_processor", None) or manager._create_batch_processor
    manager.batch_processor = create()
    runner, device = manager.batch_processor.model_runner, manager.model.device
    processors, sample, forward = runner.logit_processor, runner._sample, runner.compute_batch
    most = manager.continuous_batching_config.max_requests_per_batch
    logits = torch.empty((most, mask.width), dtype=torch.float32, device=device)
    reset = manager.batch_processor.reset

    def wait() -> None:
        # transformers 5.17 fills its inputs on a stream that its first passes do not wait for.
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def reset_and_wait() -> None:
        reset()
        wait()

    def keep_logits(scores: torch.Tensor, output_ids: torch.Tensor) -> None:
        rows = scores[0, :most]
        logits[: len(rows)].copy_(rows)

    def compute_batch(model: Any, batch: dict[str, Any]) -> None:
        forward(model, batch)
        io = runner.inputs_and_outputs
        host = io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io
        requests = [one.state for one in host.requests_in_batch if one.has_new_token]
        if not requests or not manager.is_running():  # a chunk of a prompt, or the warm-up
            return
        mask.requests, rows, stream = requests, len(requests), io.compute_stream
        with torch.get_device_module(device).stream(stream) if stream else nullcontext():
            last = batch["input_ids"][0, batch["logits_indices"][:rows]]
            try:
                scores = processors(last, logits[:rows], batch["logits_processor_args"][:, :rows])
            except Exception as error:
                mask.error = error
                raise
            sample(scores[None], io.get_cb_kwargs()[-1])

    wait()
    manager.batch_processor.reset = reset_and_wait
    runner.logit_processor = copy.copy(processors)
    runner.logit_processor.do_processing = False
    runner._sample, runner.compute_batch = keep_logits, compute_batch
