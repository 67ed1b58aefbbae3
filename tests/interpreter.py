"""Triton reads TRITON_INTERPRET on import, so interpreted kernels get a process of their own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_interpreted(module):
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    return subprocess.run(
        [sys.executable, "-m", module],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
