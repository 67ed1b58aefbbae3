"""The lists of a long text.

A small model fills a list from every part, whatever the part says. But with the best items in view,
it repeats those if it finds nothing like them. So parts are read with the best part as an example,
and passages with the best passage after them, and the repeats are dropped.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Generator, Iterator
from itertools import chain, starmap
from statistics import median
from typing import NamedTuple

from constrained_gen.tasks.extraction.answers import Tree, lists_of, values_of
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

    def _after_whole(self, reply: Reply) -> Iterator[ListReading]:
        tree, document = reply.tree, self.answer.document
        members = tree.items() if isinstance(tree, dict) and reply.target.keys else [(None, tree)]
        for key, member in members:
            names = _names(reply, member)
            if names and _are_many(reply, names) and self.splitter.is_long(document):
                yield self._from_passages(key, names, [], True)

    def _from_parts(self, key: str | None, filled: list[Reply]) -> ListReading:
        def evidence(reply: Reply) -> tuple[bool, float]:
            first = next(one for one in reply.values if one.is_in_list)
            return first.span is not None, first.confidence

        answer, first, form = self.answer, max(filled, key=evidence), self._form(key)
        # Under the same prompt, the list begins with the same item.
        for best in (yield [Job([answer], part := first.part, first.form)]):
            example = form.with_example(part.text, best.tree)
            if self.splitter.room(example.blank) > 2 * self.splitter.count(part.text):
                form = example
            jobs = [Job([answer], one.part, form) for one in filled if one.part != part]
            others = (yield jobs) if jobs else []
            if not (names := _names(best, best.tree)):
                return
            # Any name looks like an item, so each must be found again in its passage.
            found = {one: _names(one, one.tree) for one in others}
            is_list = best.target.type_at(() if key is None else (key,)).is_list
            unsure = {one: own for one, own in found.items() if own and is_list}
            answer.replies = [one for one in answer.replies if one not in unsure]
            are_many = any(starmap(_are_many, [(best, names), *found.items()]))
            yield from self._from_passages(key, names, [*chain(*unsure.values())], are_many)

    def _from_passages(
        self, key: str | None, names: list[int], unsure: list[int], are_many: bool
    ) -> ListReading:
        """Where names are many, a model lists a few and stops. So if most of a sample of passages
        have some beside the best one, all are read. Otherwise those of the `unsure` names are."""
        answer, passages = self.answer, self.splitter.passages(self.answer.document)
        starts = [0, *(one.start for one in passages[1:])]
        best = passages[bisect(starts, names[0]) - 1]  # after the first, a model may drift

        def jobs(form: Form, some: list[Part]) -> list[Job]:
            return [Job([answer], one, form, is_passage=True) for one in some]

        form, strict = self._form(key), self._form(key).with_ending(best.text)
        sample = passages[:: math.ceil(len(passages) / _SAMPLE)]
        replies = (yield jobs(strict, sample)) if are_many else []
        answer.replies = [one for one in answer.replies if one not in replies]
        if 2 * sum(bool(_names(one, one.tree)) for one in replies) <= len(replies):
            places = sorted({bisect(starts, one) - 1 for one in unsure})
            yield jobs(strict, [passages[at] for at in places])
            return
        for example in (yield jobs(form, [best])):
            others = [one for one in passages if one != best]
            yield jobs(form.with_example(best.text, example.tree), others)

    def _form(self, key: str | None) -> Form:
        return self.answer.forms.loose(None if key is None else frozenset([key]), True)


def _names(reply: Reply, tree: Tree) -> list[int]:
    """Where the items start in the whole text, if they are short.

    Rows with numbers or dates do not count: a model copies a table to its end, and needs its head.
    """
    if any(reply.target.type_at(o.keys).conversion for o in values_of(tree) if o.is_in_list):
        return []
    items = (item for some in lists_of(tree) for item in some)
    spans = [*filter(None, (next((o.span for o in values_of(i) if o.span), None) for i in items))]
    is_short = spans and median(end - start for start, end in spans) <= _NAME_LENGTH
    return [reply.part.start + start for start, _ in spans] if is_short else []


def _are_many(reply: Reply, names: list[int]) -> bool:
    return len(names) >= _SEVERAL or reply.has_looped
