"""Recording a function as a CUDA graph."""

from __future__ import annotations

import threading
from collections.abc import Callable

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
            # Libraries set themselves up on a stream's first use, which cannot be recorded.
            main, side = torch.cuda.current_stream(), torch.cuda.Stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                expected = function()
            main.wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
                output = function()
            graph.replay()
            if (output - expected).abs().max() > _TOLERANCE * expected.abs().max():
                raise RuntimeError("its replay gives other logits than the model")

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay
