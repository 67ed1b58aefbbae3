"""Which kernels are patched in, by whom, and whether they can run where they are."""

from __future__ import annotations

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from constrained_gen.diagnosis.placement import Placement
from constrained_gen.diagnosis.report import Finding, abridged
from constrained_gen.kernels.copies import twin
from constrained_gen.kernels.forwards import Function, method_of, swap_of
from constrained_gen.kernels.guard.rerouting import Rerouter, undo_rerouting
from constrained_gen.kernels.guard.sites import Site
from constrained_gen.kernels.libraries import device_type_for, library_of, library_of_forward
from constrained_gen.kernels.rebinding import names_used

_GUARD = "Call cg.kernels.guard(model); cg.generate does so by itself."


class PatchInventory:
    def __init__(self, model: nn.Module):
        #: Other libraries' kernels, guarded or not, by module name.
        self.foreign = _sites(model, beneath_guard=True)
        self._unguarded = _sites(model, beneath_guard=False)
        #: The kernels that `patch` put in.
        self.ours: dict[str, str] = {}
        #: Modules that launch kernels where `guard` cannot get between.
        self.out_of_reach: list[str] = []
        for name, module in model.named_modules():
            forward = method_of(module)
            swap = swap_of(forward)
            if swap is not None and swap.author == "patch":
                self.ours[name] = swap.kernel
            elif (forward is None or name not in self.foreign) and _uses_kernels(module):
                self.out_of_reach.append(name)
                self._unguarded.pop(name, None)

    def findings(self, placement: Placement) -> Iterator[Finding]:
        by_library: dict[str, Counter[str]] = defaultdict(Counter)
        for sites in self.foreign.values():
            for site in sites:
                by_library[site.library.name][site.name] += 1
        if self.ours:
            by_library["cg.kernels.patch"].update(self.ours.values())
        for library, kernels in by_library.items():
            listed = ", ".join(f"{count} × {name}" for name, count in kernels.items())
            yield Finding("ok", "kernels", f"Patched in by {library}: {listed}.")
        if not by_library and not self.out_of_reach:
            yield Finding("ok", "kernels", "No fused kernels are patched in.")
        if lost := placement.lost_hooks():
            yield Finding(
                "error",
                "kernels",
                f"A patch has overwritten accelerate's hook on {abridged(lost)}. Offloaded weights "
                "stay unloaded, and a launch on them is an illegal memory access.",
                _GUARD,
            )
        yield from self._misplaced(placement)
        if self.out_of_reach:
            on_cpu = any(str(placement.devices.get(name)) == "cpu" for name in self.out_of_reach)
            yield Finding(
                "error" if on_cpu else "warning",
                "kernels",
                f"guard cannot get at the kernels of {abridged(self.out_of_reach)}, which are "
                "called from custom code.",
                "Keep these modules on the current GPU, or call guard before wrapping them.",
            )

    def _misplaced(self, placement: Placement) -> Iterator[Finding]:
        faults = defaultdict(list)
        for name, sites in self.foreign.items():
            device = placement.devices.get(name)
            if device is None:
                continue
            exposed = {site.name for site in self._unguarded.get(name, ())}
            for site in sites:
                cannot_run = device.type != device_type_for(site.library)
                if cannot_run and site.reference is None:
                    fault = f"cannot run on {device}, and has no torch version"
                    remedy = "Move the model to a GPU, or load it without this kernel."
                elif site.name not in exposed or (site.avoids_cpu and device.type == "cpu"):
                    continue
                elif cannot_run:
                    fault, remedy = f"cannot run on {device}", _GUARD
                elif not site.library.selects_device and not _is_current(device):
                    fault, remedy = f"may launch on the current device and not on {device}", _GUARD
                else:
                    continue
                faults[f"A kernel from {site.library.name} {fault}", remedy].append(name)
        for (fault, remedy), names in faults.items():
            yield Finding("error", "kernels", f"{fault}: {abridged(names)}.", remedy)
        if self.foreign and not faults and not placement.lost_hooks() and not self.out_of_reach:
            state = "not guarded, but safe where they are" if self._unguarded else "guarded"
            yield Finding("ok", "kernels", f"The kernels of other libraries are {state}.")


def _sites(model: nn.Module, beneath_guard: bool) -> dict[str, list[Site]]:
    found: dict[str, list[Site]] = {}
    noted: list[Site] = []

    def note(site: Site) -> Function:
        noted.append(site)
        return lambda *args, **kwargs: None

    for name, module in twin(model).named_modules():
        if beneath_guard:
            undo_rerouting(module)
        if Rerouter(note).reroute(module):
            found[name] = noted[:]
            noted.clear()
    return found


def _uses_kernels(module: nn.Module) -> bool:
    """Whether any forward that may run for the module is a kernel's, or names one."""
    state = vars(module)
    forwards = [state.get("forward"), state.get("_old_forward")]
    forwards += [vars(kind).get("forward") for kind in type(module).__mro__]
    for wrapper in filter(None, forwards):
        forward = inspect.unwrap(wrapper, stop=lambda function: swap_of(function) is not None)
        if swap_of(forward) is not None:
            return False
        forward = getattr(forward, "__func__", forward)
        if library_of(forward) is not None:
            return library_of_forward(module, forward) is not None
        if inspect.isfunction(forward):
            used = map(forward.__globals__.get, names_used(forward.__code__))
            # The loss is not computed in generation.
            if any(library_of(value) and "Loss" not in repr(value) for value in used):
                return True
    return False


def _is_current(device: torch.device) -> bool:
    backend = getattr(torch, device.type)
    if device.index is None or not hasattr(backend, "current_device"):
        return True
    return bool(backend.current_device() == device.index)
