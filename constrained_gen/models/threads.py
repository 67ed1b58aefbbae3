"""What a thread must observe while it runs a model, on each kind of device.

CPU: torch starts a thread for each core of the host, and under a container's quota they stall each
other. So a thread's OpenMP limit is lowered while it runs a model. And each thread that computes
gets a team of its own; with more members in all than cores, GNU's OpenMP puts them to sleep after
every operator, which slows a small pass down. So a thread that hands work on ends its team.
So does one that forks: the child would wait forever for members that it does not have, or for a
lock of MKL that another thread held. So a fork comes between others' steps and endings. The workers
of a pool stall each other too, so each keeps to its share of the cores.

MPS: two threads that use it at once can crash the process, so they take turns.

CUDA: torch 2.11 marks the default generator for the length of a graph's capture, and a draw on any
other thread then raises. Reading, setting and seeding that generator are safe. Our sampler takes
`exclusive` for each draw. Stock `generate` may draw anywhere in a step: in sampling, beams, drafts,
dropout or a caller's processor. So captures happen between its steps.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import psutil
import torch
from threadpoolctl import ThreadpoolController

from constrained_gen.container import usable_cores

_LONGEST_WAIT = 0.2  # seconds; a step may be long
_LONGEST_FORK_WAIT = 5

_ONE_AT_A_TIME = ("mps",)
_OMP_PAUSE_SOFT = 1

exclusive = threading.Lock()
_turn, _next_in_line = threading.Lock(), threading.Lock()
_ending_team = threading.RLock()
_running: dict[int, str] = {}  # by thread, the type of device that it is using
_shares: dict[int, int] = {}  # by process, its cores if it is a worker


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """While this thread may use the device at any time, except inside `paused`."""
    # A caller's processor may make a call of its own.
    with paused(), _within_quota() if device.type == "cpu" else nullcontext():
        _resume(device.type)
        try:
            yield
        finally:
            _leave()


@contextmanager
def paused() -> Iterator[None]:
    """Lets captures and other threads run, and at its end waits for the one under way.

    An exception does not wait: the garbage collector may close a stream during a capture.
    """
    kind = _leave()
    yield
    if kind:
        _resume(kind)


@contextmanager
def capturing_on(device: torch.device) -> Iterator[bool]:
    """Gives False if another thread stays inside a step; the capture must then be put off."""
    with exclusive:
        yield _wait_until_free(device.type, _LONGEST_WAIT)


def _wait_until_free(kind: str, seconds: float) -> bool:
    """Whether all other threads have left that type of device. The caller holds `exclusive`."""
    deadline = time.monotonic() + seconds
    while kind in (_running | {threading.get_ident(): ""}).values():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0005)
    return True


def _resume(kind: str) -> None:
    if kind in _ONE_AT_A_TIME:
        with _next_in_line:  # or a thread that has just had its turn could take the next too
            _turn.acquire()
    with exclusive:
        _running[threading.get_ident()] = kind


def _leave() -> str | None:
    if (kind := _running.pop(threading.get_ident(), None)) in _ONE_AT_A_TIME:
        _turn.release()
    return kind


def cpu_threads() -> int:
    """How many compute a pass on the CPU."""
    cores = usable_cores()
    return min(torch.get_num_threads(), cores, _shares.get(os.getpid(), cores))


def share_cores_if_worker() -> None:
    """A pool starts all its workers first, so this one's siblings tell how many there are."""
    modules = (sys.modules.get(name) for name in ("multiprocessing", "multiprocess"))
    if os.getpid() in _shares or not any(one and one.parent_process() for one in modules):
        return
    with suppress(psutil.Error):
        workers = len(psutil.Process(os.getppid()).children())
        cores = min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())
        _shares[os.getpid()] = max(cores // max(workers, 1), 1)


def end_openmp_team() -> None:
    """This thread's own. Its next parallel operator starts a new one."""
    for library in _openmp().select(prefix="libgomp").lib_controllers:
        if pause := getattr(library.dynlib, "omp_pause_resource_all", None):
            with _ending_team:
                pause(_OMP_PAUSE_SOFT)


@cache
def prepare_for_forks() -> None:
    """Once for the process, as Python cannot take the hook back."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
        )


def _before_fork() -> None:
    exclusive.acquire()
    _wait_until_free("cpu", _LONGEST_FORK_WAIT)
    _ending_team.acquire()
    end_openmp_team()


def _after_fork() -> None:
    exclusive.release()
    _ending_team.release()


def check_usable_after_fork(model: Any) -> None:
    """For a model that this process has inherited."""
    if found := {weight.device.type for weight in model.parameters()} - {"cpu"}:
        raise RuntimeError(
            f"A forked process cannot use its parent's model on {min(found)}. Use one process, or "
            'start the others with "spawn": for datasets, multiprocess.set_start_method("spawn").'
        )


def _within_quota() -> AbstractContextManager[Any]:
    """`torch.set_num_threads` would act on the whole process, and rebuild a pool at each call."""
    threads = cpu_threads()
    return _openmp().limit(limits=threads) if threads < torch.get_num_threads() else nullcontext()


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")
