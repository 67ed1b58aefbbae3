"""`doctor`, which runs the checks in order."""

from __future__ import annotations

from typing import Any

from torch import nn

from constrained_gen.diagnosis.agreement import check_agreement
from constrained_gen.diagnosis.patches import PatchInventory
from constrained_gen.diagnosis.path import check_path
from constrained_gen.diagnosis.placement import Placement
from constrained_gen.diagnosis.report import Report
from constrained_gen.diagnosis.tokens import check_eos, check_width
from constrained_gen.diagnosis.weights import check_weights
from constrained_gen.kernels.guard.guarding import modules_of
from constrained_gen.kernels.guard.inputs import transformers_model
from constrained_gen.vocabulary import text_tokenizer


def doctor(model: nn.Module, tokenizer: Any) -> Report:
    """Checks vocabulary sizes, EOS ids, placement, fused kernels and the path. Print the result.

    `report.ok` is false if anything would crash or corrupt generation. The model is not changed,
    and no kernel is launched where it could fail.
    """
    modules_of(model)
    tokenizer = text_tokenizer(tokenizer)
    core = transformers_model(model)
    if core is None:
        raise TypeError(f"Expected a transformers model, got {type(model).__name__}.")
    placement = Placement(core)
    inventory = PatchInventory(core)
    placed = list(placement.findings())
    can_run = all(finding.level != "error" for finding in placed)
    return Report(
        (
            *check_width(core, tokenizer),
            *check_eos(core, tokenizer),
            *placed,
            *inventory.findings(placement),
            *check_agreement(core, inventory, placement, can_run),
            *check_weights(core, inventory),
            *check_path(model, inventory, can_run),
        )
    )
