"""Both sandboxes, and what reusing a spawned worker must not change."""

import itertools
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from constrained_gen.schema.specs import JsonSpec, RegexSpec
from constrained_gen.server.sandbox import Target, create_sandbox, spawning
from constrained_gen.server.sandbox.spawning import SpawnSandbox
from constrained_gen.vocabulary import Vocabulary, stops
from tests.cases import SCHEMA
from tests.server.serving import SLOW, has_ended, wait_until
from tests.server.stuck import HOLDING_THE_GIL, IN_PYTHON, Stuck

pytestmark = pytest.mark.extended

GOOD = JsonSpec(json.dumps(SCHEMA))


@pytest.fixture
def target(tokenizer):
    return Target(Vocabulary.of(tokenizer), stops(tokenizer, None, None), len(tokenizer))


@pytest.fixture
def workers():
    others = set(psutil.Process().children())
    yield lambda: set(psutil.Process().children()) - others
    wait_until(lambda: set(psutil.Process().children()) <= others)


@pytest.mark.parametrize("kind", [create_sandbox, SpawnSandbox])
def test_a_report_names_the_spec_that_fails_or_is_stuck(target, workers, kind):
    sandbox = kind(Stuck(*target), 0.3)  # less than a worker's start-up
    refused = sandbox.run([GOOD, RegexSpec("("), GOOD])
    assert len(refused.passed) == 1 and refused.error and not refused.timed_out
    stuck = sandbox.run([GOOD, HOLDING_THE_GIL, GOOD])
    assert len(stuck.passed) == 1 and stuck.timed_out
    passed = sandbox.run([GOOD, GOOD])
    assert len(passed.passed) == 2 and passed.error is None
    sandbox.close()


@pytest.mark.parametrize("kind", [create_sandbox, SpawnSandbox])
def test_work_that_nobody_wants_ends(target, workers, kind):
    sandbox, asked = kind(Stuck(*target), 1000), itertools.count()
    assert sandbox.run([GOOD, IN_PYTHON], lambda: next(asked) < 5).error
    assert sandbox.run([GOOD]).error is None
    sandbox.close()


def test_slow_schemas_in_all_workers_leave_room_for_another(target, workers):
    sandbox = SpawnSandbox(Stuck(*target), 1000)
    sandbox.start()
    first = workers()
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(sandbox.run, [IN_PYTHON]) for _ in first]
        try:
            wait_until(sandbox._idle.empty)
            assert sandbox.run([GOOD]).error is None and not any(one.done() for one in slow)
        finally:
            for one in first:
                one.kill()
    sandbox.close()


def test_a_cached_spec_is_charged_its_first_time(target, workers):
    sandbox = SpawnSandbox(target, 60)
    (first,) = sandbox.run([GOOD]).passed
    assert sandbox.run([GOOD]).passed == [first] and len(workers()) == 1
    sandbox.close()


@pytest.mark.parametrize("cause", ["grew", "died"])
def test_a_worker_is_replaced(target, workers, monkeypatch, cause):
    if cause == "grew":
        monkeypatch.setattr(spawning, "_GROWTH", 1.05)
    sandbox = SpawnSandbox(target, 60)
    assert sandbox.run([GOOD]).error is None
    (first,) = workers()
    if cause == "grew":
        large = SLOW | {"properties": dict(list(SLOW["properties"].items())[:300])}
        assert sandbox.run([JsonSpec(json.dumps(large))]).error is None
    else:
        first.kill()
    wait_until(lambda: has_ended(first))
    assert sandbox.run([GOOD]).error is None
    sandbox.close()


@pytest.mark.parametrize(("spec", "seconds"), [(IN_PYTHON, 1000), (HOLDING_THE_GIL, 0.2)])
def test_a_busy_worker_ends_when_the_server_is_killed(target, spec, seconds):
    code = """if True:
        import pickle, sys
        from constrained_gen.server.sandbox import spawning
        spawning._Worker._watch = lambda *_: print("busy", flush=True)
        target, seconds, spec = pickle.load(sys.stdin.buffer)
        spawning.SpawnSandbox(target, seconds).run([spec])
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) as server:
        try:
            pickle.dump((Stuck(*target), seconds, spec), server.stdin)
            server.stdin.flush()
            assert server.stdout.readline() == b"busy\n"
            (worker,) = psutil.Process(server.pid).children()
        finally:
            server.kill()
    wait_until(lambda: has_ended(worker))
