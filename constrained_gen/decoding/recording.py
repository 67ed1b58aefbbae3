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

    def record(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A replay of `function`, checked against a real run. So it must be safe to repeat."""
        with exclusive, torch.cuda.device(self._device), sdpa_kernel(_ATTENTION):
            main, side = torch.cuda.current_stream(), _side_stream(self._device)
            side.wait_stream(main)
            with torch.cuda.stream(side):  # a failed recording does not leave its stream by itself
                expected = function()  # libraries set up on first use, which cannot be recorded
                graph, output = self._capture(function, side)
            main.wait_stream(side)
            graph.replay()
            if (output - expected).abs().max() > _TOLERANCE * expected.abs().max():
                raise RuntimeError("its replay gives other logits than the model")

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay

    def _capture(self, function: Callable[[], Tensor], stream: Any) -> tuple[Any, Tensor]:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                output = function()
        except RuntimeError:
            # Until some recording ends well, torch may refuse to draw random numbers.
            with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
                torch.zeros(1, device=self._device)
            raise
        return graph, output


@cache
def _side_stream(device: torch.device) -> Any:
    """Graphs share memory only if they share a stream, and each stream keeps a workspace."""
    return torch.cuda.Stream(device)
