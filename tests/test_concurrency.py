import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import constrained_gen as cg
from constrained_gen.concurrency import cached_property, on_checkpoint


def test_a_slow_property_blocks_no_other_instance():
    has_begun, may_end = threading.Event(), threading.Event()

    class Owner:
        def __init__(self, work):
            self.work = work

        @cached_property
        def value(self):
            return [self.work()]

    slow, quick = Owner(lambda: has_begun.set() or may_end.wait(120)), Owner(may_end.set)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lambda: slow.value)
        assert has_begun.wait(120) and quick.value is quick.value
        assert waiting.result() == [True]


def ranges(names):
    return {"properties": {name: {"minimum": len(name) * at} for at, name in enumerate(names)}}


@pytest.mark.parametrize(
    ("build", "source"),
    [
        (cg.json_schema, ranges),
        (cg.regex, "|".join),
        (cg.lark, lambda names: "start: " + " ".join(f"/{name}+/" for name in names)),
        (cg.gbnf, lambda names: "root ::= " + " ".join(f'"{name}"+' for name in names)),
    ],
    ids=["schema", "regex", "lark", "gbnf"],
)
def test_compiling_can_be_paused_at_each_part(tokenizer, build, source):
    names, passed = [f"{build.__name__}{number}" for number in range(50)], []
    token = on_checkpoint.set(lambda: passed.append(None))
    try:
        build(source(names), tokenizer)
    finally:
        on_checkpoint.reset(token)
    assert len(passed) >= len(names)
