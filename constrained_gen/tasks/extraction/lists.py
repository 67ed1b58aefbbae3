"""The lists of a long text.

A small model fills a list from every part, whatever the part says. But after the best part and its
items as an example, it repeats those items if it finds nothing like them. So the other parts are
read with that example, and the repeats are dropped.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from itertools import chain, starmap
from statistics import median
from typing import NamedTuple

from constrained_gen.tasks.extraction.answers import Tree, as_written, lists_of, values_of
from constrained_gen.tasks.extraction.forms import Form
from constrained_gen.tasks.extraction.jobs import Answer, Job
from constrained_gen.tasks.extraction.parts import Part, Splitter
from constrained_gen.tasks.extraction.replies import Reply

ListReading = Generator[list[Job], list[Reply], None]
"""It yields the jobs of each round, and is sent their replies."""

_SEVERAL = 3  # items
_SAMPLE = 8  # passages
_NAME_LENGTH = 64  # characters; longer items would not fit a passage


class Lists(NamedTuple):
    """Those of one answer."""

    answer: Answer
    splitter: Splitter

    def readings(self) -> Iterator[ListReading]:
        """One for each outermost key with a list. Its first items leave the answer's replies."""
        answer = self.answer
        if len(answer.parts) == 1:
            yield from chain.from_iterable(map(self._after_whole, answer.replies))
            return
        filled: dict[str | None, list[Reply]] = defaultdict(list)
        replies, answer.replies = answer.replies, []
        for reply in replies:
            has_items = any(one.is_in_list for one in reply.values)
            (filled[reply.form.key] if has_items else answer.replies).append(reply)
        yield from starmap(self._from_parts, filled.items())

    def _from_parts(self, key: str | None, filled: list[Reply]) -> ListReading:
        def evidence(reply: Reply) -> tuple[bool, float]:
            first = next(one for one in reply.values if one.is_in_list)
            return first.span is not None, first.confidence

        answer, best = self.answer, max(filled, key=evidence).part
        for reply in (yield [Job([answer], best, self._form(key))]):
            form, read = self._with_example(key, best, reply.tree), [reply]
            if others := [Job([answer], one.part, form) for one in filled if one.part != best]:
                read += yield others
            if any(_may_have_more(one, one.tree) for one in read):
                yield from self._from_passages(form)

    def _after_whole(self, reply: Reply) -> Iterator[ListReading]:
        """A text that was read whole is read again for the lists that may have more."""
        tree, document = reply.tree, self.answer.document
        members = tree.items() if isinstance(tree, dict) and reply.target.keys else [(None, tree)]
        for key, member in members:
            parts = self.splitter.parts_of_long(document) if _may_have_more(reply, member) else []
            if len(parts) > 1:
                best = max(parts, key=lambda part: len([*values_of(_inside(member, part))]))
                shown = _inside(member if key is None else {key: member}, best)
                yield self._from_passages(self._with_example(key, best, shown))

    def _from_passages(self, form: Form) -> ListReading:
        """Where names are many, a model lists a few and stops. So if most of a sample of passages
        have more, all passages are read. If few have, those are likelier to be a model's guesses.
        """
        answer = self.answer
        passages = self.splitter.passages(answer.document)
        jobs = [Job([answer], one, form, is_passage=True) for one in passages]
        step = math.ceil(len(jobs) / _SAMPLE)
        sample = yield jobs[::step]
        if 2 * sum(map(_has_more, sample)) > len(sample):
            yield [job for at, job in enumerate(jobs) if at % step]
        else:
            answer.replies = [one for one in answer.replies if one not in sample]

    def _with_example(self, key: str | None, part: Part, shown: Tree) -> Form:
        """If that leaves room for another part and its answer."""
        form = self._form(key).with_example(part.text, shown)
        has_room = self.splitter.room(form.blank) > 2 * self.splitter.count(part.text)
        return form if has_room else self._form(key)

    def _form(self, key: str | None) -> Form:
        return self.answer.forms.loose(None if key is None else frozenset([key]), True)


def _may_have_more(reply: Reply, tree: Tree) -> bool:
    """Not so rows with numbers or dates: a model copies a table to its end, and needs its head."""
    for items in lists_of(tree):
        values = [*values_of(items)]
        sizes = [one.span[1] - one.span[0] for one in values if one.span]
        has_rows = any(reply.target.type_at(one.keys).conversion for one in values)
        has_names = sizes and median(sizes) <= _NAME_LENGTH and not has_rows
        if has_names and (len(items) >= _SEVERAL or reply.has_looped):
            return True
    return False


def _has_more(reply: Reply) -> bool:
    """Whether it has an item from its text that the example lacks."""
    items = (item for some in lists_of(reply.tree) for item in some)
    new = (one for one in items if as_written(one) not in reply.form.repeats)
    return any(value.span for one in new for value in values_of(one))


def _inside(tree: Tree, part: Part) -> Tree:
    """With the items alone that stand in this part."""

    def is_inside(item: Tree) -> bool:
        starts = (one.span[0] - part.start for one in values_of(item) if one.span)
        return 0 <= next(starts, -1) < len(part.text)

    if isinstance(tree, dict):
        return {key: _inside(one, part) for key, one in tree.items()}
    return list(filter(is_inside, tree)) if isinstance(tree, list) else tree
