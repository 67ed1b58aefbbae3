"""Whether a model takes our runtime or stock `generate`."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from constrained_gen.diagnosis.patches import PatchInventory
from constrained_gen.diagnosis.report import Finding
from constrained_gen.kernels import guard
from constrained_gen.kernels.copies import twin
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime.loading import runner_for


def check_path(model: nn.Module, inventory: PatchInventory, can_run: bool) -> Iterator[Finding]:
    try:
        state = inspect_model(model)
        if not can_run or inventory.out_of_reach:
            yield Finding(
                "warning",
                "path",
                "The fast path was not tried, since running the model is not safe.",
                "Deal with the findings above, and run doctor again.",
            )
            return
        if inventory.foreign:  # as `cg.generate` would guard the model itself
            state = inspect_model(guard(twin(state.model)))
        runner_for(state)
    except Unsupported as reason:
        yield Finding(
            "warning",
            "path",
            f"The model takes stock generate, which is slower. Reason: {reason}.",
            "None is needed for valid results. docs/models.md says what the fast path needs.",
        )
    else:
        yield Finding("ok", "path", "The model takes the fast path.")
