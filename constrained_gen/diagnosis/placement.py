"""Where each layer computes, and whether its weights and inputs can get there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import nn

from constrained_gen.diagnosis.report import Finding, abridged
from constrained_gen.kernels.forwards import hook_is_lost
from constrained_gen.kernels.placement import hook_device, hooks, own_device


class Placement:
    """The device of each module, and what is wrong with that."""

    def __init__(self, model: nn.Module):
        self._model = model
        #: Where each module computes; None where nothing says so.
        self.devices: dict[str, torch.device | None] = {}
        self._unreachable: list[str] = []
        self._places = self._locate("", model, None)

    def findings(self) -> Iterator[Finding]:
        by_place = defaultdict(list)
        for name, place in self._places.items():
            by_place[place].append(name)
        for place, names in by_place.items():
            yield Finding("ok", "placement", f"On {place}: {_in_ranges(names)}.")
        if self._unreachable:
            yield Finding(
                "error",
                "placement",
                f"No hook brings the weights of {abridged(self._unreachable)} to where they are "
                "needed.",
                "Load the model again with from_pretrained(device_map=...), and do not replace "
                "its modules afterwards.",
            )
        elif len(by_place) > 1 and not any(any(hooks(m)) for m in self._model.modules()):
            yield Finding(
                "error",
                "placement",
                "The layers are on several devices, and no hook moves tensors between them.",
                "Call model.to(device), or accelerate.dispatch_model(model, device_map).",
            )
        attention = str(getattr(self._model.config, "_attn_implementation", ""))
        if "flash" in attention and any(place.startswith("cpu") for place in by_place):
            yield Finding(
                "error",
                "placement",
                f"Some layers run on the CPU, where {attention} does not.",
                'Call model.set_attn_implementation("sdpa").',
            )

    def lost_hooks(self) -> list[str]:
        return [name for name, module in self._model.named_modules() if hook_is_lost(module)]

    def _locate(self, name: str, module: nn.Module, holder: nn.Module | None) -> dict[str, str]:
        """The place of each largest part that has only one; `holder` has the nearest hook."""
        holder = module if hook_device(module) is not None else holder
        device = own_device(module) if holder is None else hook_device(holder)
        places = {}
        rests = {weight.device for weight in module.parameters(recurse=False)}
        if rests:
            elsewhere = any(not _same(rest, device) for rest in rests)
            if elsewhere and not _brings_weights(holder, module):
                self._unreachable.append(name)
                places[name] = str(next(iter(rests)))
            else:
                places[name] = f"{device} (offloaded)" if elsewhere else str(next(iter(rests)))
        children = [(f"{name}.{n}".lstrip("."), child) for n, child in module.named_children()]
        for child_name, child in children:
            places.update(self._locate(child_name, child, holder))
        found = (self.devices[child_name] for child_name, _ in children)
        self.devices[name] = device or next(filter(None, found), None)
        if device is None:  # Modules without weights compute beside their siblings.
            for child_name, _ in children:
                self.devices[child_name] = self.devices[child_name] or self.devices[name]
        return {name: next(iter(places.values()))} if len(set(places.values())) == 1 else places


def _same(rest: torch.device, device: torch.device | None) -> bool:
    return device is not None and rest.type == device.type and device.index in (None, rest.index)


def _brings_weights(holder: nn.Module | None, module: nn.Module) -> bool:
    def brings(hook: Any) -> bool:
        if not hasattr(hook, "offload"):
            return True  # It moves the whole module, as cpu_offload_with_hook's does.
        return bool(hook.offload and (holder is module or hook.place_submodules))

    return holder is not None and any(map(brings, hooks(holder)))


def _in_ranges(names: list[str]) -> str:
    """Joins `layers.0`, `layers.1`, `layers.2` into `layers.0-2`."""

    def run_of(item: tuple[int, str]) -> tuple[str, int]:
        position, name = item
        stem, _, last = name.rpartition(".")
        return (stem, int(last) - position) if last.isdigit() else (name, 0)

    runs = [[name for _, name in run] for _, run in groupby(enumerate(names), run_of)]
    parts = [run[0] + (f"-{run[-1].rpartition('.')[2]}" if run[1:] else "") for run in runs]
    shown = ", ".join(part or "the whole model" for part in parts[:8])
    return shown if len(parts) <= 8 else f"{shown} and {len(parts) - 8} more"
