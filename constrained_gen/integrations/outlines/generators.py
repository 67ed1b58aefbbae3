"""Random numbers on the logits' device, from a generator that may be on another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class DeviceGenerator:
    """Draws on another device what a generator with the caller's seed would draw there."""

    def __init__(self) -> None:
        self._local: torch.Generator | None = None
        self._left: torch.Tensor | None = None  # the state in which the caller's was left

    @contextmanager
    def on(
        self, device: torch.device, rng: torch.Generator | None
    ) -> Iterator[torch.Generator | None]:
        local = None if rng is None or _serves(rng, device) else _new_generator(device)
        if rng is None or local is None:
            yield rng
        elif rng.device.type == device.type:
            local.set_state(rng.get_state())
            yield local
            rng.set_state(local.get_state())
        else:
            yield self._seeded(local, rng)

    def _seeded(self, fresh: torch.Generator, rng: torch.Generator) -> torch.Generator:
        """States differ in kind between device types, so only a seed can cross."""
        state, seed = rng.get_state(), rng.initial_seed()
        # Drawing moves the caller's generator on, so that seeding it again is noticed.
        drawn = int(torch.randint(2**62, (), generator=rng, device=rng.device))
        untouched = self._left is not None and torch.equal(state, self._left)
        if self._local is None or self._local.device != fresh.device or not untouched:
            unused = torch.equal(state, torch.Generator(rng.device).manual_seed(seed).get_state())
            self._local = fresh.manual_seed(seed if unused else drawn)
        self._left = rng.get_state()
        return self._local


def _serves(rng: torch.Generator, device: torch.device) -> bool:
    return rng.device.type == device.type and rng.device.index in (None, device.index)


def _new_generator(device: torch.device) -> torch.Generator | None:
    try:
        return torch.Generator(device)
    except RuntimeError:  # a backend without generators of its own draws with the host's
        return None
