"""`guard`: safe inference on a model that another library has patched."""

from __future__ import annotations

import threading
from typing import TypeVar

from torch import nn

from constrained_gen.kernels.forwards import hook_is_lost, restore_hook
from constrained_gen.kernels.guard.inputs import accept_inputs_from_anywhere
from constrained_gen.kernels.guard.rerouting import Rerouter
from constrained_gen.kernels.guard.routing import safe_call

Model = TypeVar("Model", bound=nn.Module)
# `generate` guards on every call, and two threads restoring one hook would make it call itself.
_guarding = threading.Lock()


def guard(model: Model) -> Model:
    """Makes a model that Liger, fla or Hub kernels have patched safe in any placement.

    From then on each call of such a kernel runs on the device of its tensors, or as plain torch
    where it cannot run. Accelerate hooks that a patch overwrote are restored, and inputs on another
    device are moved to the model. Only this instance changes, and not at all if it has no such
    kernels. Call it again after patching again. Returns `model`.
    """
    rerouter = Rerouter(safe_call)
    found = False
    with _guarding:
        for module in modules_of(model).values():
            if hook_is_lost(module):
                restore_hook(module)
            found |= rerouter.reroute(module)
        if found:
            accept_inputs_from_anywhere(model)
    return model


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch model, got {type(model).__name__}. Pass what from_pretrained() "
            "returned, or `pipeline.model`."
        )
    return dict(model.named_modules())
