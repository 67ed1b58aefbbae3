"""Runs each patched kernel beside its reference, on a copy of the model that shares its weights."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from constrained_gen.diagnosis.patches import PatchInventory
from constrained_gen.diagnosis.placement import Placement
from constrained_gen.diagnosis.report import Finding, abridged
from constrained_gen.errors import first_line
from constrained_gen.kernels.copies import twin
from constrained_gen.kernels.forwards import Function, hook_is_lost, restore_hook
from constrained_gen.kernels.fused.agreement import distance, mismatch
from constrained_gen.kernels.fused.fusions import NoKernel, fusion_for
from constrained_gen.kernels.fused.launchers import Launcher
from constrained_gen.kernels.guard.references import reference_for
from constrained_gen.kernels.guard.rerouting import Rerouter, undo_rerouting
from constrained_gen.kernels.guard.routing import call_on, launch_device, safe_call
from constrained_gen.kernels.guard.sites import Site
from constrained_gen.kernels.libraries import device_type_for
from constrained_gen.kernels.placement import input_device
from constrained_gen.models.keywords import cache_keyword

# Loose enough for kernels that sum in another order, in bfloat16 or on tensor cores.
_TOLERANCE = 0.05
_PROMPT_LENGTH = 8


def check_agreement(
    model: nn.Module, inventory: PatchInventory, placement: Placement, can_run: bool
) -> Iterator[Finding]:
    if inventory.ours:
        yield from _check_ours(model, inventory)
    if not inventory.foreign:
        return
    if not can_run or inventory.out_of_reach:
        yield Finding(
            "warning",
            "agreement",
            "The kernels were not compared with torch, since running the model is not safe.",
            "Deal with the findings above, and run doctor again.",
        )
        return
    trial = _Comparison()
    if any(
        _expected_output(site) or _can_launch(site, placement.devices.get(name))
        for name, sites in inventory.foreign.items()
        for site in sites
    ):
        try:
            trial.run(model)
        except Exception as error:
            yield Finding(
                "warning",
                "agreement",
                f"The trial run stopped at {type(error).__name__}: {error}",
                "Check that the model runs on input_ids alone, without its patches.",
            )
    yield from trial.findings(inventory)


def _check_ours(model: nn.Module, inventory: PatchInventory) -> Iterator[Finding]:
    launcher = Launcher.for_this_machine()
    faults = defaultdict(list)
    for name, kernel in inventory.ours.items():
        module = model.get_submodule(name)
        try:
            fusion = fusion_for(module)
        except NoKernel:
            continue  # Its activation was replaced, and is being called again.
        if fusion is not None and (fault := mismatch(fusion, module, launcher)):
            faults[f"{kernel}: {fault}"].append(name)
    for fault, names in faults.items():
        remedy = "Call cg.kernels.patch(model) again, which leaves it out."
        yield Finding("error", "agreement", f"{fault}: {abridged(names)}.", remedy)
    if not faults:
        what = "kernels" if launcher.device_type else "formulas of the kernels"
        yield Finding("ok", "agreement", f"The {what} from cg.kernels.patch agree with torch.")


class _Comparison:
    def __init__(self) -> None:
        self._launched: set[tuple[str, str]] = set()
        self._by_formula: set[tuple[str, str]] = set()
        self._faults: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)

    def run(self, model: nn.Module) -> None:
        copy = twin(model)
        for name, module in copy.named_modules():
            if hook_is_lost(module):
                restore_hook(module)
            undo_rerouting(module)
            Rerouter(functools.partial(self._comparing, name)).reroute(module)
            module.training = False  # `eval()` would load Hub kernels again.
        ids = torch.arange(_PROMPT_LENGTH, device=input_device(model))[None] + 1
        decoder = {"decoder_input_ids": ids} if copy.config.is_encoder_decoder else {}
        with torch.no_grad():
            output = copy(input_ids=ids, use_cache=True, **decoder)
            # Recurrent layers have other kernels for decoding than for the prompt.
            keyword = cache_keyword(copy)
            caches = [value for value in _values(output) if hasattr(value, "get_seq_length")]
            if keyword and caches and not decoder:
                copy(input_ids=ids[:, :1], use_cache=True, **{keyword: caches[0]})

    def findings(self, inventory: PatchInventory) -> Iterator[Finding]:
        for (library, kernel), faults in self._faults.items():
            yield Finding(
                "error",
                "agreement",
                f"{kernel} from {library} {next(iter(faults.values()))}: {abridged(faults)}.",
                "Load the model without this kernel; cg.kernels.patch checks its own.",
            )
        every = {(name, s.name) for name, sites in inventory.foreign.items() for s in sites}
        counts = {
            "were launched and compared with torch": len(self._launched),
            "cannot run here and were compared by formula": len(self._by_formula - self._launched),
            "could not be compared": len(every - self._launched - self._by_formula),
        }
        summary = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        verdict = (
            " None disagrees." if not self._faults and self._launched | self._by_formula else ""
        )
        yield Finding("ok", "agreement", f"Of {len(every)} kernels, {summary}.{verdict}")

    def _comparing(self, name: str, site: Site) -> Function:
        reference = site.reference
        if reference is None:
            return safe_call(site)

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
        device = launch_device(device_type_for(site.library), args, kwargs)
        try:
            if device is not None:
                self._launched.add((name, site.name))
                got = call_on(device, site.fused, args, kwargs)
            elif (formula := _expected_output(site)) is not None:
                self._by_formula.add((name, site.name))
                got = formula(*args, **kwargs)
            else:
                return None
        except Exception as error:
            cause = first_line(error)
            return f"raises {type(error).__name__} ({cause})"
        found = distance(got, expected)
        return f"disagrees with torch (relative error {found:.2g})" if found > _TOLERANCE else None


def _can_launch(site: Site, device: torch.device | None) -> bool:
    return device is not None and device.type == device_type_for(site.library)


def _expected_output(site: Site) -> Function | None:
    """What the kernel computes, in torch; it shows a kernel bound to the wrong kind of module."""
    formula = reference_for(site.fused)
    return None if formula is site.reference else formula


def _values(output: Any) -> list[Any]:
    return list(output.values() if hasattr(output, "values") else output)


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
