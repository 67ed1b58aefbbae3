import gc
import weakref

from constrained_gen.automata.memo import memoized, memoized_by_key


class Owner:
    pass


def test_a_result_is_computed_once_for_each_owner_and_key_even_if_it_is_none():
    calls = []

    @memoized
    def alone(owner):
        calls.append(owner)

    @memoized_by_key
    def keyed(owner, key):
        calls.append((owner, key))

    first, second = Owner(), Owner()
    for owner in (first, second, first):
        assert alone(owner) is keyed(owner, 1) is keyed(owner, 2) is None
    assert calls == [first, (first, 1), (first, 2), second, (second, 1), (second, 2)]


def test_a_result_that_refers_to_its_owner_is_freed_with_it():
    @memoized
    def wrapped(owner):
        return [owner]

    reference = weakref.ref(wrapped(Owner())[0])
    gc.collect()
    assert reference() is None
