"""Recording a model's passes as CUDA graphs, one for each shape of pass."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from constrained_gen.errors import first_line
from constrained_gen.models.threads import capturing_on

LARGEST_GRAPH = 2048  # tokens; a longer pass takes the GPU longer than launching it takes the host
_INPUT_SIZE = 2**20


def padded_size(tokens: int, least: int) -> int:
    """Sizes are few, since each takes a graph, and lie closer where tokens cost more."""
    power = 1 << (tokens - 1).bit_length()
    step = power if tokens <= 128 else max(power // 8, 64)
    return max(-(-tokens // step) * step, least)


class CudaGraphCache:
    """Its graphs share their input and their memory, so an output lasts until the next pass.

    They all run on the default stream, so that no two use cuBLAS's workspace at once.
    """

    def __init__(self, device: torch.device):
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._input = torch.empty(_INPUT_SIZE, dtype=torch.int64, device=device)
        self._graphs: dict[Hashable, tuple[Any, Tensor]] = {}
        self._anchors: list[Any] = []
        self._is_broken = False

    def run(self, shape: Hashable, given: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of `given`, a tensor on the host. The first pass of a shape records it."""
        if self._is_broken or len(given) > _INPUT_SIZE:
            return function(given.to(self._device, non_blocking=True))
        self._input[: len(given)].copy_(given, non_blocking=True)
        if shape in self._graphs:
            graph, output = self._graphs[shape]
            graph.replay()
            return output
        output = function(self._input)  # libraries set up on first use, which cannot be recorded
        with capturing_on(self._device) as may_capture, suppress(torch.cuda.OutOfMemoryError):
            if may_capture:  # or else a later pass of this shape records it
                self._record(shape, lambda: function(self._input))
        return output

    def _record(self, shape: Hashable, function: Callable[[], Tensor]) -> None:
        recorder = _recorder(self._device)
        try:
            self._anchors.append(recorder.anchor())
            self._graphs[shape] = recorder.record(function, self._pool)
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._is_broken = True
            self._graphs.clear()
            cause = first_line(error.__context__ or error)
            warnings.warn(
                f"This model decodes without CUDA graphs, and so more slowly: {cause}", stacklevel=2
            )


class _Recorder:
    """What all graphs on one device share: the stream that they are recorded on, and so cuBLAS's
    workspace for that stream."""

    def __init__(self, device: torch.device):
        self._device = device
        # torch hands out few streams in turn, and those of this priority least often.
        self._stream: Any = torch.cuda.Stream(device, priority=-2)
        self._pool = torch.cuda.graph_pool_handle()
        self._first = self.anchor()  # keeps the pool for good

    def anchor(self) -> Any:
        """Has cuBLAS take its workspace, if it has none, from a pool that is never given back.

        `torch.compile` frees all workspaces, while our graphs would go on writing to theirs.
        """
        square = torch.zeros(16, 16, dtype=torch.float16, device=self._device)

        def multiply() -> Tensor:
            return torch.nn.functional.linear(square @ square, square, square[0])

        multiply()
        return self.record(multiply, self._pool)[0]

    def record(self, function: Callable[[], Tensor], pool: Any) -> tuple[Any, Tensor]:
        torch.cuda.synchronize()
        try:
            return self._capture(function, pool)
        except RuntimeError:
            # Until some recording ends well, torch may refuse to draw random numbers.
            with suppress(RuntimeError):
                self._capture(lambda: torch.zeros(1, device=self._device), None)
            raise

    def _capture(self, function: Callable[[], Tensor], pool: Any) -> tuple[Any, Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
        self._stream.synchronize()
        return graph, output


_recorder = cache(_Recorder)  # one per device, for as long as the process has its CUDA context
