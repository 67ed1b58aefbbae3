"""Recording a function as a CUDA graph."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# No thread may draw random numbers on a GPU while another records.
exclusive = threading.Lock()
_TOLERANCE = 0.02  # of the largest logit
# cuDNN's attention spends a long time on each new shape.
_ATTENTION = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Recorder:
    """Its graphs share their memory, so each one's output lasts until the next replay of any."""

    def __init__(self, device: torch.device):
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._anchors: list[Any] = []

    def record(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A replay of `function`, checked against a real run. So it must be safe to repeat."""
        with exclusive, torch.cuda.device(self._device), sdpa_kernel(_ATTENTION):
            expected = function()  # libraries set up on first use, which cannot be recorded
            torch.cuda.empty_cache()  # nothing can be freed during a recording
            studio = _studio(self._device)
            self._anchors.append(studio.anchor())
            graph, output = studio.capture(function, self._pool)
            studio.replay(graph)
            if (output - expected).abs().max() > _TOLERANCE * expected.abs().max():
                raise RuntimeError("its replay gives other logits than the model")

        def replay() -> Tensor:
            studio.replay(graph)
            return output

        return replay


class _Studio:
    """What all graphs on one device share: the stream that they are recorded on, and so cuBLAS's
    workspace for that stream."""

    def __init__(self, device: torch.device):
        self._device = device
        # torch hands out few streams in turn, and those of this priority least often.
        self._stream: Any = torch.cuda.Stream(device, priority=-1)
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
        return self.capture(multiply, self._pool)[0]

    def capture(self, function: Callable[[], Tensor], pool: Any) -> tuple[Any, Tensor]:
        torch.cuda.synchronize()
        try:
            return self._capture(function, pool)
        except RuntimeError:
            # Until some recording ends well, torch may refuse to draw random numbers.
            with suppress(RuntimeError):
                self._capture(lambda: torch.zeros(1, device=self._device), None)
            raise

    def replay(self, graph: Any) -> None:
        """Always on the default stream, so that no two graphs use the workspace at once."""
        current = torch.cuda.current_stream(self._device)
        default = torch.cuda.default_stream(self._device)
        if current == default and torch.cuda.current_device() == self._device.index:
            graph.replay()
            return
        default.wait_stream(current)
        with torch.cuda.device(self._device), torch.cuda.stream(default):
            graph.replay()
        current.wait_stream(default)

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


_studio = cache(_Studio)
