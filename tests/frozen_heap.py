"""`python -m pytest -p tests.frozen_heap`: keeps garbage collection cheap.

A full collection walks all of torch, transformers and what earlier tests have imported, which takes
about a second. So what is alive before a test module starts is hidden from the collector.
"""

import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit
