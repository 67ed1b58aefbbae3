"""Finds modules that a patch has rebuilt with fresh weights, as old versions of Liger did."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from constrained_gen.diagnosis.patches import PatchInventory
from constrained_gen.diagnosis.report import Finding, Topic, abridged
from constrained_gen.kernels.libraries import library_of
from constrained_gen.kernels.placement import hooks

_WEIGHTS = Topic("weights")
_ROWS = 16  # of each matrix, that are compared
Checkpoint = dict[str, Any]  # the open safetensors file that holds each weight


def check_weights(model: nn.Module, inventory: PatchInventory) -> Iterator[Finding]:
    patched = [*inventory.third_party, *inventory.ours]
    if not patched:
        return
    checkpoint = _open_checkpoint(model)
    lost, compared = [], 0
    for name in dict.fromkeys(patched):
        module = model.get_submodule(name)
        replaced = library_of(type(module)) is not None
        kept = set()
        for part_name, part in _own_parts(name, module):
            for short, weight in part.named_parameters(recurse=False):
                key = f"{part_name}.{short}"
                kept.add(key)
                rows = _first_rows(part, short, weight)
                if rows is None:
                    continue
                saved = _saved_rows(checkpoint, model, key, weight)
                if saved is not None:
                    compared += 1
                    if _is_unrelated(rows, saved):
                        lost.append(name)
                # Without a checkpoint, only a module that came in after loading is a suspect.
                elif (
                    replaced and _was_added_after_loading(part, model) and _is_untouched(part, rows)
                ):
                    lost.append(name)
        biases = {key for key in checkpoint if key.startswith(f"{name}.") and key.endswith(".bias")}
        if replaced and biases - kept:
            lost.append(name)
    if lost:
        yield _WEIGHTS.error(
            f"A patch has lost the weights of {abridged(lost)}, so the text will be garbled.",
            "Load the model again, and patch it with cg.kernels.patch or a current Liger.",
        )
    elif compared:
        yield _WEIGHTS.ok(f"{compared} patched weights match the checkpoint's.")
    else:
        message = "No patched weight looks newly made; there is no checkpoint to compare with."
        yield _WEIGHTS.ok(message)


def _own_parts(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The module and its projections, without the adapters that PEFT has added to them."""
    yield name, module
    for child_name, child in module.named_children():
        yield f"{name}.{child_name}", getattr(child, "base_layer", child)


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
        is_reset = bool((rows == 1).all() or (rows == 0).all())
        return is_reset and not torch.allclose(rows, saved, atol=1e-2)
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
        initial = 1.0 - float(getattr(module, "offset", 0.0))  # of a norm
        return not isinstance(module, nn.Linear) and bool((rows == initial).all())
    if not isinstance(module, nn.Linear):
        return False
    # nn.Linear draws uniformly up to this bound; trained weights have long tails.
    bound = float(module.in_features**-0.5)
    return float(rows.abs().max()) <= bound * 1.01 and float(rows.std()) > bound * 0.5


def _open_checkpoint(model: Any) -> Checkpoint:
    """Empty if the model was built from a config, or its files are gone or of another format."""
    from safetensors import SafetensorError, safe_open

    checkpoint: Checkpoint = {}
    for path in _files(model):
        with suppress(OSError, SafetensorError):
            file: Any = safe_open(path, framework="pt")
            checkpoint |= dict.fromkeys(file.keys(), file)
    # A model built from a loaded config has the checkpoint's name and none of its weights.
    embeddings = model.get_input_embeddings()
    name = next((name for name, module in model.named_modules() if module is embeddings), "")
    rows = _first_rows(embeddings, "weight", embeddings.weight)
    saved = _saved_rows(checkpoint, model, f"{name}.weight", embeddings.weight)
    return checkpoint if rows is None or saved is None or not _is_unrelated(rows, saved) else {}


def _saved_rows(checkpoint: Checkpoint, model: Any, name: str, like: Tensor) -> Tensor | None:
    """The first rows of a saved weight; None unless one of that name and shape is there."""
    key = name if name in checkpoint else name.removeprefix(f"{model.base_model_prefix}.")
    saved = checkpoint[key].get_slice(key) if key in checkpoint else None
    if saved is None or tuple(saved.get_shape()) != like.shape:
        return None
    rows: Tensor = saved[:] if like.ndim < 2 else saved[: min(_ROWS, len(like))]
    return rows.float()


def _files(model: Any) -> list[Path]:
    """The safetensors files that the model was loaded from, found without the network."""
    from huggingface_hub import try_to_load_from_cache

    name = str(getattr(model, "name_or_path", "") or "")
    folder = Path(name)
    if not name:
        return []
    if not folder.is_dir():
        revision = getattr(model.config, "_commit_hash", None)
        try:
            config = try_to_load_from_cache(name, "config.json", revision=revision)
        except ValueError:  # Neither a folder nor a well-formed Hub name.
            return []
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    return sorted(folder.glob("model*.safetensors"))
