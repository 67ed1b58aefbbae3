"""Which kernels are patched in, whether they can run where they are, and agree with torch."""

from __future__ import annotations

import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from constrained_gen.diagnosis.placement import Placement
from constrained_gen.diagnosis.report import Finding, Topic, abridged
from constrained_gen.errors import first_line
from constrained_gen.kernels import libraries, rebinding
from constrained_gen.kernels.formulas import reference_for
from constrained_gen.kernels.guarding import Rerouter, undo_rerouting
from constrained_gen.kernels.libraries import Function, Site, device_type_for
from constrained_gen.kernels.patching import Launcher, NoKernel, distance, fusion_for, mismatch
from constrained_gen.kernels.placement import input_device
from constrained_gen.models.support import cache_keyword

_KERNELS = Topic("kernels")
_GUARD = "Call cg.kernels.guard(model); cg.generate does so by itself."
_AGREEMENT = Topic("agreement")
# Loose enough for kernels that sum in another order, in bfloat16 or on tensor cores.
_TOLERANCE = 0.05
_PROMPT_LENGTH = 8


class PatchInventory:
    """The kernels that a model calls."""

    def __init__(self, model: nn.Module):
        #: Third-party kernels, guarded or not, by module name.
        self.third_party = _sites(model, beneath_guard=True)
        self._unguarded = _sites(model, beneath_guard=False)
        #: The kernels that `patch` put in.
        self.ours: dict[str, str] = {}
        #: Modules whose kernels are called from custom code, which `guard` cannot reroute.
        self.out_of_reach: list[str] = []
        self._lost_hooks = [
            name for name, module in model.named_modules() if rebinding.hook_is_lost(module)
        ]
        for name, module in model.named_modules():
            forward = rebinding.method_of(module)
            swap = rebinding.swap_of(forward)
            if swap is not None and swap.author == "patch":
                self.ours[name] = swap.kernel
            elif (forward is None or name not in self.third_party) and _uses_kernels(module):
                self.out_of_reach.append(name)
                self._unguarded.pop(name, None)

    def findings(self, placement: Placement) -> Iterator[Finding]:
        by_library: dict[str, Counter[str]] = defaultdict(Counter)
        for sites in self.third_party.values():
            for site in sites:
                by_library[site.library.name][site.name] += 1
        if self.ours:
            by_library["cg.kernels.patch"].update(self.ours.values())
        for library, kernels in by_library.items():
            listed = ", ".join(f"{count} × {name}" for name, count in kernels.items())
            yield _KERNELS.ok(f"Patched in by {library}: {listed}.")
        if not by_library and not self.out_of_reach:
            yield _KERNELS.ok("No fused kernels are patched in.")
        if self._lost_hooks:
            yield _KERNELS.error(
                f"A patch has overwritten accelerate's hook on {abridged(self._lost_hooks)}. "
                "Offloaded weights stay unloaded, and a launch on them is an illegal memory "
                "access.",
                _GUARD,
            )
        yield from self._misplaced(placement)
        if self.out_of_reach:
            on_cpu = any(str(placement.devices.get(name)) == "cpu" for name in self.out_of_reach)
            finding = _KERNELS.error if on_cpu else _KERNELS.warning
            yield finding(
                f"guard cannot get at the kernels of {abridged(self.out_of_reach)}, which are "
                "called from custom code.",
                "Keep these modules on the current GPU, or call guard before wrapping them.",
            )

    def _misplaced(self, placement: Placement) -> Iterator[Finding]:
        faults = defaultdict(list)
        for name, sites in self.third_party.items():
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
                elif not site.library.selects_device and not libraries.is_current(device):
                    fault, remedy = f"may launch on the current device and not on {device}", _GUARD
                else:
                    continue
                faults[f"A kernel from {site.library.name} {fault}", remedy].append(name)
        for (fault, remedy), names in faults.items():
            yield _KERNELS.error(f"{fault}: {abridged(names)}.", remedy)
        if self.third_party and not faults and not self._lost_hooks and not self.out_of_reach:
            state = "not guarded, but safe where they are" if self._unguarded else "guarded"
            yield _KERNELS.ok(f"The kernels of other libraries are {state}.")


def _rerouted_copy(
    model: nn.Module, route: Callable[[str, Site], Function], beneath_guard: bool = True
) -> Any:
    """A copy of the model in which each kernel is replaced by `route(module's name, site)`."""
    copy = rebinding.copy_modules(model)
    for name, module in copy.named_modules():
        rebinding.restore_hook(module)
        if beneath_guard:
            undo_rerouting(module)
        Rerouter(functools.partial(route, name)).reroute(module)
        module.training = False  # `eval()` would load Hub kernels again.
    return copy


def _sites(model: nn.Module, beneath_guard: bool) -> dict[str, list[Site]]:
    found: dict[str, list[Site]] = {}

    def record(name: str, site: Site) -> Function:
        found.setdefault(name, []).append(site)
        return lambda *args, **kwargs: None

    _rerouted_copy(model, record, beneath_guard)
    return found


def _uses_kernels(module: nn.Module) -> bool:
    """Whether any forward that may run for the module is a kernel's, or names one."""
    state = vars(module)
    forwards = [state.get("forward"), state.get("_old_forward")]
    forwards += [vars(kind).get("forward") for kind in type(module).__mro__]
    for wrapper in filter(None, forwards):
        forward = inspect.unwrap(wrapper, stop=rebinding.swap_of)
        if rebinding.swap_of(forward) is not None:
            return False
        forward = getattr(forward, "__func__", forward)
        if libraries.library_of(forward) is not None:
            return libraries.library_of_forward(module, forward) is not None
        if inspect.isfunction(forward):
            used = map(forward.__globals__.get, rebinding.names_used(forward.__code__))
            # The loss is not computed in generation.
            if any(libraries.library_of(value) and "Loss" not in repr(value) for value in used):
                return True
    return False


def check_agreement(
    model: nn.Module, inventory: PatchInventory, placement: Placement, can_run: bool
) -> Iterator[Finding]:
    if inventory.ours:
        yield from _check_ours(model, inventory)
    if not inventory.third_party:
        return
    if not can_run or inventory.out_of_reach:
        yield _AGREEMENT.skipped("The kernels were not compared with torch")
        return
    comparison = _Comparison()
    types = {name: device.type for name, device in placement.devices.items() if device}
    if any(
        _formula(site) or (name in types and types[name] == device_type_for(site.library))
        for name, sites in inventory.third_party.items()
        for site in sites
    ):
        try:
            comparison.run(model)
        except Exception as error:
            yield _AGREEMENT.warning(
                f"The comparison stopped at {type(error).__name__}: {error}",
                "Check that the model runs on input_ids alone, without its patches.",
            )
    yield from comparison.findings(inventory)


def _check_ours(model: nn.Module, inventory: PatchInventory) -> Iterator[Finding]:
    launcher = Launcher.for_this_machine()
    faults = defaultdict(list)
    for name, kernel in inventory.ours.items():
        module = model.get_submodule(name)
        try:
            fusion = fusion_for(module, launcher)
        except NoKernel:
            continue  # Its activation was replaced, and is being called again.
        if fusion is not None and (fault := mismatch(fusion, module, launcher)):
            faults[f"{kernel}: {fault}"].append(name)
    for fault, names in faults.items():
        remedy = "Call cg.kernels.patch(model) again, which leaves it out."
        yield _AGREEMENT.error(f"{fault}: {abridged(names)}.", remedy)
    if not faults:
        what = "kernels" if launcher.device_type else "formulas of the kernels"
        yield _AGREEMENT.ok(f"The {what} from cg.kernels.patch agree with torch.")


class _Comparison:
    """Runs each third-party kernel beside its torch version, in a copy of the model."""

    def __init__(self) -> None:
        self._launched: set[tuple[str, str]] = set()
        self._by_formula: set[tuple[str, str]] = set()
        self._faults: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)

    def run(self, model: nn.Module) -> None:
        copy = _rerouted_copy(model, self._comparing)
        ids = torch.arange(_PROMPT_LENGTH, device=input_device(model))[None] + 1
        decoder = {"decoder_input_ids": ids} if copy.config.is_encoder_decoder else {}
        with torch.no_grad():
            output = copy(input_ids=ids, use_cache=True, **decoder)
            # Recurrent layers have other kernels for decoding than for the prompt.
            keyword = cache_keyword(copy)
            values = output.values() if hasattr(output, "values") else output
            caches = [value for value in values if hasattr(value, "get_seq_length")]
            if keyword and caches and not decoder:
                copy(input_ids=ids[:, :1], use_cache=True, **{keyword: caches[0]})

    def findings(self, inventory: PatchInventory) -> Iterator[Finding]:
        for (library, kernel), faults in self._faults.items():
            yield _AGREEMENT.error(
                f"{kernel} from {library} {next(iter(faults.values()))}: {abridged(faults)}.",
                "Load the model without this kernel; cg.kernels.patch checks its own.",
            )
        every = {(name, s.name) for name, sites in inventory.third_party.items() for s in sites}
        counts = {
            "were launched and compared with torch": len(self._launched),
            "cannot run here and were compared by formula": len(self._by_formula - self._launched),
            "could not be compared": len(every - self._launched - self._by_formula),
        }
        summary = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        verdict = (
            " None disagrees." if not self._faults and self._launched | self._by_formula else ""
        )
        yield _AGREEMENT.ok(f"Of {len(every)} kernels, {summary}.{verdict}")

    def _comparing(self, name: str, site: Site) -> Function:
        reference = site.reference
        if reference is None:
            return libraries.safe_call(site)

        def compare(*args: Any, **kwargs: Any) -> Any:
            # Kernels write in place. A cache cannot be advanced twice, so those calls are skipped.
            stateful = any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))
            own_args = tuple(map(_cloned, args))
            own_kwargs = {key: _cloned(value) for key, value in kwargs.items()}
            expected = reference(*args, **kwargs)
            if not stateful and (fault := self._fault(name, site, own_args, own_kwargs, expected)):
                self._faults[site.library.name, site.name][name] = fault
            return expected

        return compare

    def _fault(
        self, name: str, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any
    ) -> str | None:
        device = libraries.launch_device(device_type_for(site.library), args, kwargs)
        try:
            if device is not None:
                self._launched.add((name, site.name))
                got = libraries.call_on(device, site.fused, args, kwargs)
            elif (formula := _formula(site)) is not None:
                self._by_formula.add((name, site.name))
                got = formula(*args, **kwargs)
            else:
                return None
        except Exception as error:
            return f"raises {type(error).__name__} ({first_line(error)})"
        found = distance(got, expected)
        return f"disagrees with torch (relative error {found:.2g})" if found > _TOLERANCE else None


def _formula(site: Site) -> Function | None:
    """What the kernel computes, in torch; it shows a kernel bound to the wrong kind of module."""
    formula = reference_for(site.fused)
    return None if formula is site.reference else formula


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
