"""Several rows' masks at once, on llguidance's own threads."""

from __future__ import annotations

import os
from collections.abc import Iterable

import numpy as np
from llguidance import LLExecutor
from numpy.typing import NDArray

from constrained_gen.grammar.backends.base import Matcher
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

FEWEST_ROWS = 4  # for fewer, waking the threads takes longer than they save
_MOST_THREADS = 8


def precompute_masks(matchers: Iterable[Matcher], vocabulary: Vocabulary) -> None:
    """Make each one's next `fill_bitmask` quick: llguidance remembers a matcher's last mask."""
    natives = [native for matcher in matchers if (native := matcher.native) is not None]
    if len(natives) >= FEWEST_ROWS and (pool := _executor(vocabulary, os.getpid())):
        masks: NDArray[np.int32] = np.empty((len(natives), vocabulary.words), np.int32)
        jobs = [(native, index) for index, native in enumerate(natives)]
        pool.unsafe_compute_mask_ptr(jobs, masks.ctypes.data, masks.strides[0], len(masks))


@per_vocabulary(4)
def _executor(vocabulary: Vocabulary, process: int) -> LLExecutor | None:
    """One per process, since a fork does not take threads along. None on few cores."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return LLExecutor(min(cores // 2, _MOST_THREADS)) if cores >= 4 else None
