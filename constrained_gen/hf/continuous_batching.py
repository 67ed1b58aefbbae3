"""transformers' continuous batching under a constraint.

It runs the forward pass, the processors and sampling as one CUDA graph, where no Python runs. A
mask needs the last token, and near the budget the scores too. So the graph ends at the logits
here, and transformers' processors and sampler run after it, with ours among them.
"""

from __future__ import annotations

import copy
import inspect
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import torch
import transformers

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint, GrammarState, fill_bitmasks
from constrained_gen.hf.adapters import adapter_kind, virtual_tokens
from constrained_gen.hf.eos import ConstraintByEos
from constrained_gen.hf.processor import check_budget
from constrained_gen.hf.settings import Settings
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.masks.scores import best_allowed
from constrained_gen.vocabulary import head_width

_KEPT_MANAGER = "_cached_continuous_batching_manager"  # where a model has its persistent one
_OLDEST = (5, 17)
_DEFAULT_MAX_LENGTH = 20  # which `generate` puts into a config that has none


def generate_batch(
    constraint: CompiledConstraint, model: Any, inputs: Any, budget: int, kwargs: dict[str, Any]
) -> Any:
    _check_version()
    check_budget([constraint], budget)
    owner = _owner(model)
    kwargs = _keywords(owner, kwargs, list(constraint.stops.eos))
    batching = ConstrainedBatching(owner, ConstraintByEos(constraint, owner))
    training = {module: module.training for module in owner.modules()}
    attention = owner.config._attn_implementation
    try:
        return batching.generate_batch(inputs, max_new_tokens=budget, **kwargs)
    finally:
        for module, flag in training.items():
            module.training = flag
        if owner.config._attn_implementation != attention:
            owner.set_attn_implementation(attention)


class ConstrainedBatching:
    """A model's methods for continuous batching, under a constraint.

    They run on a shallow copy of the model, which takes our overrides and a persistent manager.
    """

    def __init__(self, model: Any, constraint: ConstraintByEos):
        self._model, self._constraint = model, constraint
        self._view: Any = None
        self._errors: deque[Exception] = deque(maxlen=1)

    def init_manager(self, *args: Any, **kwargs: Any) -> Any:
        return self._current_view().init_continuous_batching(*args, **kwargs)

    def generate_batch(self, *args: Any, **kwargs: Any) -> Any:
        self._errors.clear()
        outputs = self._current_view().generate_batch(*args, **kwargs)
        if self._errors:  # transformers only logs them
            raise self._errors.pop()
        return outputs

    def destroy_kept_manager(self) -> None:
        view, self._view = self._view, None
        if view is not None:
            view.destroy_cached_continuous_batching_manager()

    def _current_view(self) -> Any:
        _check_version()
        if getattr(self._view, _KEPT_MANAGER, None) is None:
            view = self._view = copy.copy(self._model)
            vars(view).pop(_KEPT_MANAGER, None)  # the model's own is not constrained
            view.init_continuous_batching = partial(self._init_manager, view)
        return self._view

    def _init_manager(self, view: Any, /, *args: Any, **kwargs: Any) -> Any:
        kept, kind = getattr(view, _KEPT_MANAGER, None), type(view)
        masks = _RequestMasks(self._constraint, head_width(view), self._errors)
        view._get_logits_processor = partial(
            kind._get_logits_processor, view, logits_processor=[masks]
        )
        manager = kind.init_continuous_batching(view, *args, **kwargs)
        if manager is not kept:
            self._model.eval()  # as transformers has done to the copy, and so to all its layers
            manager.add_request = self._checking(manager.add_request, manager.generation_config)
            _mask_every_run(manager, masks)
        return manager

    def _checking(self, add_request: Callable[..., Any], config: Any) -> Callable[..., Any]:
        """An error on the manager's thread would fail all requests, so each is checked first."""
        signature = inspect.signature(add_request)

        @wraps(add_request)
        def add_checked_request(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            given = call.arguments
            eos, budget = (
                getattr(config, name) if given.get(name) is None else given[name]
                for name in ("eos_token_id", "max_new_tokens")
            )
            try:
                constraint = self._constraint.get(eos)
                if budget is None:
                    budget = _budget(self._model, config, len(given["input_ids"]))
                check_budget([constraint], budget)
            except Exception as error:
                self._errors.append(error)
                raise
            given |= {"eos_token_id": list(constraint.stops.halting), "max_new_tokens": budget}
            return add_request(*call.args, **call.kwargs)

        return add_checked_request


def _check_version() -> None:
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise ConstraintError(
            "Constraining generate_batch needs transformers 5.17 or later. Upgrade it, or use "
            "constrained_gen.generate, which batches continuously too."
        )


def _budget(model: Any, config: Any, prompt_length: int) -> int:
    """For a request without `max_new_tokens`, to which transformers would set no limit at all."""
    total = None if config.max_length == _DEFAULT_MAX_LENGTH else config.max_length
    settings = Settings(model, {"max_length": total} if total else {})
    return settings.given_budget(prompt_length) or settings.default_budget(prompt_length)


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

    def __init__(self, constraint: ConstraintByEos, width: int, errors: deque[Exception]):
        self._constraint, self.width, self.errors = constraint, width, errors
        self._states: dict[str, tuple[Any, GrammarState]] = {}
        self.requests: list[Any] = []

    def forget_finished(self, scheduler: Any) -> None:
        # Not by its status: a preempted request is marked as finished, and must keep its state.
        self._states = {
            name: known
            for name, known in self._states.items()
            if name in scheduler.active_requests or name in scheduler.waiting_requests
        }

    def __call__(self, last_tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self.requests:  # transformers is measuring its memory
            return scores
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
        known = self._states.get(request.request_id)
        if known and (known[0] is request or request._true_initial_tokens):  # ids can be reused
            state = known[1]
        else:
            prompt, output = request.initial_tokens[:start], request.initial_tokens[start:]
            constraint = self._constraint.get(request.eos_token_id)
            budget = request.max_new_tokens + len(output)
            (state,) = constraint.new_states([prompt], budget, self.width)
        self._states[request.request_id] = request, state
        while state.tokens != tokens[: len(state.tokens)]:
            state.rollback(1)
        for token in tokens[len(state.tokens) :]:
            state.append(token)
        return state


def _mask_every_run(manager: Any, mask: _RequestMasks) -> None:
    """A manager that is stopped and started again makes a new batch processor."""
    is_new = hasattr(manager, "_get_batch_processor")
    name = "_get_batch_processor" if is_new else "_create_batch_processor"
    stock = getattr(manager, name)

    def get_batch_processor() -> Any:
        if (found := stock()) is not manager.batch_processor:
            manager.batch_processor = found
            _sample_after_the_graph(manager, mask)
        return found

    setattr(manager, name, get_batch_processor)
    get_batch_processor()


def _sample_after_the_graph(manager: Any, mask: _RequestMasks) -> None:
    """Changes only objects of this manager."""
    runner, device = manager.batch_processor.model_runner, manager.model.device
    processors, sample, forward = runner.logit_processor, runner._sample, runner.compute_batch
    most = manager.continuous_batching_config.max_requests_per_batch
    logits = torch.empty((most, mask.width), dtype=torch.float32, device=device)
    reset, scheduler = manager.batch_processor.reset, manager.batch_processor.scheduler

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
        mask.forget_finished(scheduler)
        mask.requests, rows, stream = requests, len(requests), io.compute_stream
        with torch.get_device_module(device).stream(stream) if stream else nullcontext():
            last = batch["input_ids"][0, batch["logits_indices"][:rows]]
            try:
                scores = processors(last, logits[:rows], batch["logits_processor_args"][:, :rows])
            except Exception as error:
                mask.errors.append(error)
                raise
            finally:
                mask.requests = []
            sample(scores[None], io.get_cb_kwargs()[-1])

    wait()
    manager.batch_processor.reset = reset_and_wait
    runner.logit_processor = copy.copy(processors)
    runner.logit_processor.do_processing = False
    runner._sample, runner.compute_batch = keep_logits, compute_batch
