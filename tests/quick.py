"""`python -m pytest -p tests.quick`: a sample of every package's tests, with no download.

It leaves out tests marked `slow`, `extended` or `cluster`, and keeps only the first case of a
parametrized test. The Hub looks empty, and a test that loads from it is skipped.
"""

import itertools
import os
import tempfile

import pytest

LEFT_OUT = ("slow", "extended", "cluster")


def pytest_load_initial_conftests(early_config):
    # huggingface_hub reads these on import, which conftest.py brings about.
    empty = tempfile.TemporaryDirectory()
    early_config.add_cleanup(empty.cleanup)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=empty.name)


def pytest_collection_modifyitems(config, items):
    fast = [one for one in items if not any(map(one.get_closest_marker, LEFT_OUT))]
    tests = itertools.groupby(fast, lambda item: item.nodeid.partition("[")[0])
    kept = dict.fromkeys(next(cases) for _, cases in tests)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except OSError as error:
        from huggingface_hub.errors import LocalEntryNotFoundError

        if isinstance(error.__cause__ or error, LocalEntryNotFoundError):
            pytest.skip("needs a download")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from pytest_runtest_call())
