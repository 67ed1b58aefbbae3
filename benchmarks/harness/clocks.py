"""Clocks that are right on a device whose work is queued."""

import time

import torch


def timed(device, work):
    """The result of `work()` and the seconds until the device has finished it."""
    _synchronize(device)
    start = time.perf_counter()
    result = work()
    _synchronize(device)
    return result, time.perf_counter() - start


def cpu_timed(device, work):
    """As `timed`, but on a CPU it is the process's own time, so that other load does not count."""
    start = time.process_time()
    result, seconds = timed(device, work)
    return result, time.process_time() - start if device.type == "cpu" else seconds


def turn_off_cudnn_attention(device):
    """It plans anew for each length that it has not seen, which would swamp what is measured."""
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)


class Stopwatch:
    """The time from scores that are ready to scores that are masked, summed over a call.

    On CUDA the marks are events, so they add no sync and leave out the wait for the forward pass.
    """

    def __init__(self, device):
        self._cuda = device.type == "cuda"
        self._marks = []

    def around(self, processors):
        return [_Mark(self._mark), *processors, _Mark(self._mark)]

    def seconds(self):
        pairs = zip(self._marks[::2], self._marks[1::2], strict=True)
        if self._cuda:
            return sum(start.elapsed_time(end) for start, end in pairs) / 1000
        return sum(end - start for start, end in pairs)

    def _mark(self):
        if self._cuda:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())


class _Mark:
    def __init__(self, mark):
        self._mark = mark

    def __call__(self, input_ids, scores):
        self._mark()
        return scores


def _synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
