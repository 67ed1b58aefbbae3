"""A constraint on every call of one model's `generate`, whoever makes the call.

It joins where `generate` builds its logits processors. By then transformers has merged keywords,
configs and defaults into one length and one set of EOS ids, and every wrapper has passed the call
on to the model itself.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin, LogitsProcessorList

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.call_stack import is_healing_tokens, running_model
from constrained_gen.hf.continuous_batching import ConstrainedBatching
from constrained_gen.hf.eos import ConstraintByEos
from constrained_gen.hf.fallback import is_fallback
from constrained_gen.hf.overrides import Override, Overrides
from constrained_gen.hf.processor import ConstraintProcessor, constraints_in
from constrained_gen.vocabulary.model import as_ids

Method = Callable[..., Any]

_lock = threading.Lock()
_hooks: dict[int, _Hooks] = {}  # by the id of a model, only while it has attachments
_entered: ContextVar[tuple[Attachment, ...]] = ContextVar("attachments", default=())


class Attachment:
    """The context manager of `Constraint.attach`."""

    _is_unused = False  # until `__init__` has succeeded

    def __init__(self, constraint: CompiledConstraint, model: Any):
        constraint.check_source()
        self._constraint, self._model = constraint, _generating_model(model)
        self._by_eos = ConstraintByEos(constraint, self._model)
        self._batching = ConstrainedBatching(self._model, self._by_eos)
        self._outer: tuple[Attachment, ...] = ()  # the blocks around this one
        self._is_unused = True

    def __enter__(self) -> None:
        self._is_unused, self._outer = False, _entered.get()
        with _lock:
            if id(self._model) not in _hooks:
                _hooks[id(self._model)] = _Hooks(self._model)
            _hooks[id(self._model)].attachments.append(self)
        _entered.set((*self._outer, self))

    def __exit__(self, *exception: object) -> None:
        with _lock:
            hooks = _hooks[id(self._model)]
            hooks.attachments = _without(hooks.attachments, self)
            if not hooks.attachments:
                _hooks.pop(id(self._model)).overrides.remove()
        _entered.set(tuple(_without(list(_entered.get()), self)))
        self._batching.destroy_kept_manager()

    def __del__(self) -> None:
        if self._is_unused:
            message = "attach() constrained nothing. Use it as `with constraint.attach(model):`."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def attached_to(model: Any) -> CompiledConstraint | None:
    """The constraint that a call of this model, or of this wrapper, would get here and now."""
    if not _hooks or not isinstance(model, torch.nn.Module):
        return None
    hooks = next((found for one in _outermost(model) if (found := _hooks.get(id(one)))), None)
    attachment = hooks.current() if hooks else None
    return attachment._constraint if attachment else None


def warn_of_replacement() -> None:
    # One place for all callers, so that a program sees it once.
    warnings.warn(
        "A call has a constraint of its own, and its model has another attached. Only the call's "
        "own applies to it. Leave that out to get the attached one.",
        stacklevel=1,
    )


class _Hooks:
    """The methods of a model that has attachments. Each takes the stock method first."""

    def __init__(self, model: Any):
        self.attachments: list[Attachment] = []
        self._model, self._thread = model, threading.local()
        overrides: dict[str, Override] = {
            "_get_logits_processor": self._get_logits_processor,
            "load_custom_generate": self._load_custom_generate,
            "init_continuous_batching": self._init_continuous_batching,
            "generate_batch": self._generate_batch,
            "destroy_cached_continuous_batching_manager": self._destroy_kept_manager,
        }
        if "generate" in vars(model) or type(model).generate is not GenerationMixin.generate:
            overrides["generate"] = self._custom_generate
        known = {name: one for name, one in overrides.items() if hasattr(type(model), name)}
        self.overrides = Overrides(model, known)

    def current(self) -> Attachment | None:
        """The innermost of this thread or task. A thread with none, as a streamer's, takes any."""
        active = list(self.attachments)
        if own := [one for one in _entered.get() if one in active]:
            return own[-1]
        if not active:
            return None
        *others, last = active
        if any(o._constraint is not last._constraint and o not in last._outer for o in others):
            raise ConstraintError(
                "Several threads or tasks have attached different constraints to this model, and "
                "this one has attached none. Call attach() on the thread that generates."
            )
        return last

    def _get_logits_processor(
        self, stock: Method, generation_config: Any, input_ids_seq_length: Any = None, **kwargs: Any
    ) -> Any:
        self._thread.was_asked = True
        config, given = generation_config, kwargs.get("logits_processor") or ()
        # A draft continues another call's output, under that call's processors.
        is_inner = getattr(config, "is_assistant", False) or is_healing_tokens()
        attachment = None if is_inner or is_fallback(given) else self.current()
        if attachment:
            own = constraints_in([*given, kwargs.get("prefix_allowed_tokens_fn")])
            if all(one is attachment._constraint for one in own):
                ours = _processor(attachment._by_eos, config, input_ids_seq_length, kwargs)
                # After the caller's, so that it wins over their bans.
                kwargs["logits_processor"] = LogitsProcessorList([*given, ours])
            else:
                warn_of_replacement()
        return stock(generation_config=config, input_ids_seq_length=input_ids_seq_length, **kwargs)

    def _load_custom_generate(self, stock: Method, *args: Any, **kwargs: Any) -> Method:
        return partial(self._custom_generate, stock(*args, **kwargs))

    def _custom_generate(self, generate: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Code that is not transformers' own may decode without its processors."""
        if not self.attachments or is_fallback(kwargs.get("logits_processor") or ()):
            return generate(*args, **kwargs)
        self._thread.was_asked = False
        output = generate(*args, **kwargs)
        if not self._thread.was_asked:
            raise ConstraintError(
                f"This generate of {type(self._model).__name__} never asked the model for its "
                "logits processors, so nothing was constrained. If it passes the call on to an "
                "inner model, such as model.language_model, attach the constraint to that one."
            )
        return output

    def _init_continuous_batching(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        attachment = self.current()
        return (attachment._batching.init_manager if attachment else stock)(*args, **kwargs)

    def _generate_batch(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        if (attachment := self.current()) is None:
            return stock(*args, **kwargs)
        self._thread.was_asked = True
        outputs = attachment._batching.generate_batch(*args, **kwargs)
        if running_model() is self._model:  # with cache_implementation="paged"
            _pad(list(outputs.values()), kwargs["generation_config"].pad_token_id)
        return outputs

    def _destroy_kept_manager(self, stock: Method) -> None:
        for attachment in list(self.attachments):
            attachment._batching.destroy_kept_manager()
        stock()


def _processor(
    by_eos: ConstraintByEos, config: Any, prompt_length: int | None, kwargs: dict[str, Any]
) -> ConstraintProcessor:
    """For the call whose own copy of the generation config is `config`."""
    if prompt_length is None:
        raise ConstraintError(
            "A constraint is attached to this model, and this way of decoding cannot take it. "
            "Use model.generate, model.generate_batch or model.init_continuous_batching."
        )
    eos = as_ids(getattr(config, "_eos_token_tensor", config.eos_token_id))
    constraint = by_eos.get(eos)
    if not eos:  # it would never stop
        halting = torch.tensor(constraint.stops.halting, device=kwargs.get("device"))
        config._eos_token_tensor = halting
        if config.pad_token_id is None:
            config._pad_token_tensor = halting[0]
    return ConstraintProcessor([constraint], config.max_length - prompt_length)


def _pad(outputs: list[Any], pad: int | None) -> None:
    """`generate` makes one tensor of them, which fails if some have ended before others."""
    longest = max((len(one.prompt_ids) + len(one.generated_tokens) for one in outputs), default=0)
    for one in outputs:
        missing = longest - len(one.prompt_ids) - len(one.generated_tokens)
        one.generated_tokens += (one.generated_tokens[-1:] if pad is None else [pad]) * missing


def _generating_model(model: Any) -> Any:
    """The model beneath wrappers such as PEFT's, accelerate's and torch.compile's."""
    found = _outermost(model) if isinstance(model, torch.nn.Module) else []
    if len(found) != 1:
        holds = f", which holds {len(found)}" if found else ""
        raise TypeError(
            f"attach() takes one transformers model that can generate, got {type(model).__name__}"
            f"{holds}. For a trainer, a pipeline or a smolagents model, pass its .model."
        )
    return found[0]


def _outermost(module: torch.nn.Module) -> list[Any]:
    if isinstance(module, GenerationMixin):
        return [module]
    return list(dict.fromkeys(one for child in module.children() for one in _outermost(child)))


def _without(attachments: list[Attachment], leaving: Attachment) -> list[Attachment]:
    """Less its last entry, as one attachment may be entered several times."""
    rest = attachments[::-1]
    if leaving in rest:
        rest.remove(leaving)
    return rest[::-1]
