"""Finds modules that a patch has rebuilt with fresh weights, as old versions of Liger did."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from constrained_gen.diagnosis.checkpoint import Checkpoint
from constrained_gen.diagnosis.patches import PatchInventory
from constrained_gen.diagnosis.report import Finding, abridged
from constrained_gen.kernels.libraries import library_of
from constrained_gen.kernels.placement import hooks

_ROWS = 16


def check_weights(model: nn.Module, inventory: PatchInventory) -> Iterator[Finding]:
    patched = {name: model.get_submodule(name) for name in (*inventory.foreign, *inventory.ours)}
    if not patched:
        return
    checkpoint = Checkpoint(model)
    if not _came_from(checkpoint, model):
        checkpoint.forget()
    lost, compared = [], 0
    for name, module in patched.items():
        replaced = library_of(type(module)) is not None
        kept = set()
        for part_name, part in _own_parts(name, module):
            for short, weight in part.named_parameters(recurse=False):
                key = f"{part_name}.{short}"
                kept.add(key)
                rows = _first_rows(part, short, weight)
                if rows is None:
                    continue
                saved = checkpoint.first_rows(key, tuple(weight.shape), _ROWS)
                if saved is not None:
                    compared += 1
                    if _is_unrelated(rows, saved.float()):
                        lost.append(name)
                # Without a checkpoint, only a module that came in after loading is a suspect.
                elif (
                    replaced and _was_added_after_loading(part, model) and _is_untouched(part, rows)
                ):
                    lost.append(name)
        if replaced and set(checkpoint.biases_under(name)) - kept:
            lost.append(name)
    if lost:
        yield Finding(
            "error",
            "weights",
            f"A patch has lost the weights of {abridged(lost)}, so the text will be garbled.",
            "Load the model again, and patch it with cg.kernels.patch or a current Liger.",
        )
    elif compared:
        yield Finding("ok", "weights", f"{compared} patched weights match the checkpoint's.")
    else:
        message = "No patched weight looks newly made; there is no checkpoint to compare with."
        yield Finding("ok", "weights", message)


def _own_parts(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The module and its projections, without the adapters that PEFT has added to them."""
    yield name, module
    for child_name, child in module.named_children():
        yield f"{name}.{child_name}", getattr(child, "base_layer", child)


def _came_from(checkpoint: Checkpoint, model: Any) -> bool:
    """A model built from a loaded config has the checkpoint's name and none of its weights."""
    embeddings = model.get_input_embeddings()
    name = next((name for name, module in model.named_modules() if module is embeddings), "")
    weight = embeddings.weight
    rows = _first_rows(embeddings, "weight", weight)
    saved = checkpoint.first_rows(f"{name}.weight", tuple(weight.shape), _ROWS)
    return rows is None or saved is None or not _is_unrelated(rows, saved.float())


def _first_rows(module: nn.Module, name: str, weight: Tensor) -> Tensor | None:
    if weight.is_meta:
        maps = (getattr(hook, "weights_map", None) for hook in hooks(module))
        try:
            weight = next(found[name] for found in maps if found is not None)
        except (KeyError, StopIteration):
            return None
    if not weight.is_floating_point() or weight.element_size() == 1:
        return None  # Quantized values say nothing without their scales.
    return (weight if weight.ndim < 2 else weight[:_ROWS]).detach().to("cpu", torch.float32)


def _is_unrelated(rows: Tensor, saved: Tensor) -> bool:
    """Fine-tuning moves a weight a little; it neither resets nor redraws it."""
    if rows.ndim == 1:
        return _is_constant(rows) and not torch.allclose(rows, saved, atol=1e-2)
    if not saved.any():
        return False
    return float(torch.cosine_similarity(rows.flatten(), saved.flatten(), dim=0)) < 0.3


def _was_added_after_loading(module: nn.Module, model: nn.Module) -> bool:
    """transformers marks every module that it has initialised or loaded."""
    mark = "_is_hf_initialized"
    marked = any(getattr(item, mark, False) for item in (module, *module.parameters()))
    return not marked and any(getattr(part, mark, False) for part in model.modules())


def _is_untouched(module: nn.Module, rows: Tensor) -> bool:
    """Whether the values are those that the module's constructor leaves."""
    if rows.ndim == 1:
        return not isinstance(module, nn.Linear) and bool((rows == _start(module)).all())
    if not isinstance(module, nn.Linear):
        return False
    # nn.Linear draws uniformly up to this bound; trained weights have long tails.
    bound = float(module.in_features**-0.5)
    return float(rows.abs().max()) <= bound * 1.01 and float(rows.std()) > bound * 0.5


def _start(norm: nn.Module) -> float:
    return 1.0 - float(getattr(norm, "offset", 0.0))


def _is_constant(values: Tensor) -> bool:
    return bool((values == 1).all() or (values == 0).all())
