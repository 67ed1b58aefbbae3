"""Where each layer computes, and whether its weights and inputs can get there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import nn

from constrained_gen.diagnosis.report import Finding, Topic, abridged
from constrained_gen.kernels.placement import hook_device, hooks, own_device

_PLACEMENT = Topic("placement")


class Placement:
    """The device of each module, and what is wrong with that."""

    def __init__(self, model: nn.Module):
        self._model = model
        #: Where each module computes; None where nothing says so.
        self.devices: dict[str, torch.device | None] = {}
        self._unreachable: list[str] = []
        self._locations = self._locate("", model, None)

    def findings(self) -> Iterator[Finding]:
        by_location = defaultdict(list)
        for name, location in self._locations.items():
            by_location[location].append(name)
        for location, names in by_location.items():
            yield _PLACEMENT.ok(f"On {location}: {_in_ranges(names)}.")
        if self._unreachable:
            yield _PLACEMENT.error(
                f"No hook brings the weights of {abridged(self._unreachable)} to where they are "
                "needed.",
                "Load the model again with from_pretrained(device_map=...), and do not replace "
                "its modules afterwards.",
            )
        elif len(by_location) > 1 and not any(any(hooks(m)) for m in self._model.modules()):
            yield _PLACEMENT.error(
                "The layers are on several devices, and no hook moves tensors between them.",
                "Call model.to(device), or accelerate.dispatch_model(model, device_map).",
            )
        attention = str(getattr(self._model.config, "_attn_implementation", ""))
        if "flash" in attention and any(location.startswith("cpu") for location in by_location):
            yield _PLACEMENT.error(
                f"Some layers run on the CPU, where {attention} does not.",
                'Call model.set_attn_implementation("sdpa").',
            )

    def _locate(self, name: str, module: nn.Module, holder: nn.Module | None) -> dict[str, str]:
        """By name, where each largest part on a single device is. `holder` has the nearest hook."""
        holder = module if hook_device(module) is not None else holder
        device = own_device(module) if holder is None else hook_device(holder)
        locations = {}
        stored_on = {weight.device for weight in module.parameters(recurse=False)}
        if stored_on:
            elsewhere = any(not _same(stored, device) for stored in stored_on)
            if elsewhere and not _brings_weights(holder, module):
                self._unreachable.append(name)
                locations[name] = str(next(iter(stored_on)))
            else:
                locations[name] = (
                    f"{device} (offloaded)" if elsewhere else str(next(iter(stored_on)))
                )
        children = [(f"{name}.{n}".lstrip("."), child) for n, child in module.named_children()]
        for child_name, child in children:
            locations.update(self._locate(child_name, child, holder))
        found = (self.devices[child_name] for child_name, _ in children)
        self.devices[name] = device or next(filter(None, found), None)
        if device is None:  # Modules without weights compute beside their siblings.
            for child_name, _ in children:
                self.devices[child_name] = self.devices[child_name] or self.devices[name]
        return (
            {name: next(iter(locations.values()))}
            if len(set(locations.values())) == 1
            else locations
        )


def _same(stored: torch.device, device: torch.device | None) -> bool:
    return (
        device is not None and stored.type == device.type and device.index in (None, stored.index)
    )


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
    return abridged((part or "the whole model" for part in parts), 8)
