"""Compiling a client's schemas first in a process that can be killed.

A thread cannot be stopped, and takes the GIL from the model while it runs. A process ends even
inside native code, and all its memory goes with it.
"""

import os
import sys
from collections.abc import Callable

from constrained_gen.server.sandbox.base import (
    CompileReport,
    Passed,
    Sandbox,
    Source,
    Target,
    ToolSchema,
)
from constrained_gen.server.sandbox.spawning import SpawnSandbox

__all__ = ["CompileReport", "Passed", "Sandbox", "Source", "Target", "ToolSchema", "create_sandbox"]


def create_sandbox(
    target: Target, seconds: float, pause_for: Callable[[float], float] | None = None
) -> Sandbox:
    """Forked children share the vocabulary's tables, which each spawned worker must build.

    `pause_for` tells how long a slow child waits before it runs for so many seconds.
    """
    if sys.platform != "win32" and hasattr(os, "fork"):
        from constrained_gen.server.sandbox.forking import ForkSandbox

        return ForkSandbox(target, seconds, pause_for)
    return SpawnSandbox(target, seconds)
