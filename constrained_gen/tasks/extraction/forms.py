"""What the model fills in for one schema: the prompt that shows it, and the mask."""

from __future__ import annotations

from contextlib import suppress
from copy import copy
from functools import cache
from typing import NamedTuple

from constrained_gen.chat.prompts import Prompt
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.pointers import leaves
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.schema.view import SchemaView
from constrained_gen.tasks.extraction import prompts
from constrained_gen.tasks.extraction.answers import Tree, as_written, dumps, lists_of
from constrained_gen.tasks.extraction.prompts import Example, ExtractionPrompt, Task
from constrained_gen.tasks.extraction.schemas import Target


class Form(NamedTuple):
    prompt: ExtractionPrompt
    constraint: CompiledConstraint
    blank: Prompt  # for a text that states nothing
    example_values: frozenset[str]  # as JSON
    key: str | None = None  # the one to write, of those that the prompt shows
    only: frozenset[str] | None = None  # the outermost keys that the prompt shows
    repeats: frozenset[str] = frozenset()  # the items of an example from the same text, as JSON

    def with_example(self, text: str, answer: Tree) -> Form:
        replies = [*self.prompt.replies, (text, as_written(answer))]
        prompt = self.prompt._replace(replies=replies)
        items = frozenset(as_written(item) for items in lists_of(answer) for item in items)
        return self._replace(prompt=prompt, blank=prompt.for_text(prompts.BLANK), repeats=items)

    def with_ending(self, text: str) -> Form:
        prompt = self.prompt._replace(ending=f"\n\n{text}")
        return self._replace(prompt=prompt, blank=prompt.for_text(prompts.BLANK))


class Forms:
    """`constraint` is `original`, or the object in which its bare value is asked for."""

    def __init__(
        self,
        constraint: CompiledConstraint,
        original: CompiledConstraint,
        task: Task,
        reasons_first: bool,
    ):
        self._constraint, self._original = constraint, original
        self._task, self._reasons_first = task, reasons_first
        spec = constraint.reply.answer
        is_json = isinstance(spec, JsonSpec) and not constraint.calling
        self.target = Target(constraint, spec) if isinstance(spec, JsonSpec) and is_json else None
        self._examples = [self._checked(*pair) for pair in enumerate(task.examples)]
        self._shown, self.own_characters = task.shared, 0
        self._schema, self._reply = cache(self._loosened), cache(self._as_reply)
        self._cache_forms()

    def showing(self, examples: tuple[int, ...]) -> Forms:
        """For a text that has examples of its own."""
        if examples == self._shown:
            return self
        own = copy(self)
        own._shown = examples
        own.own_characters = sum(
            len(self._examples[at].text) for at in {*examples} - {*self._shown}
        )
        own._cache_forms()
        return own

    def _cache_forms(self) -> None:
        self.loose, self.for_key = cache(self._loose), cache(self._for_key)
        self.strict = cache(self._strict)

    def _strict(self) -> Form:
        """With the user's own constraint."""
        examples = [self._examples[at] for at in self._shown]
        if not (target := self.target):
            replies = [(text, str(value)) for text, value in examples]
            head = self._task.instructions
            return _form(
                ExtractionPrompt(head, replies, self._task.is_chat, False), self._constraint
            )
        replies = [(text, dumps(value)) for text, value in examples]
        return _form(self._prompt(target.view.text(), replies), self._constraint)

    def _loose(self, only: frozenset[str] | None, is_for_parts: bool) -> Form:
        """With values as the text has them. `only` limits the outermost keys."""
        if not self.target:
            return self.strict()
        prompt, constraint = self._schema(only, is_for_parts)
        replies = [self._reply(at, only) for at in self._shown]
        return _form(prompt._replace(replies=replies), constraint)._replace(only=only)

    def _loosened(
        self, only: frozenset[str] | None, is_for_parts: bool
    ) -> tuple[ExtractionPrompt, CompiledConstraint]:
        assert self.target
        schema = self.target.loosened(only, is_for_parts)
        shown = SchemaView.of(schema).text() if self._reasons_first else self.target.shown(schema)
        return self._prompt(shown, []), self.target.masked(schema)

    def _as_reply(self, index: int, only: frozenset[str] | None) -> tuple[str, str]:
        assert self.target
        example = self._examples[index]
        return example.text, prompts.as_reply(example, self.target, only)

    def _for_key(self, key: str) -> Form:
        """One key of a part. The prompt is that of all keys, so that the part is read once."""
        assert self.target
        constraint = self.target.masked(self.target.loosened({key}, True), key)
        return self.loose(None, True)._replace(constraint=constraint, key=key)

    def _prompt(self, schema: str, replies: list[tuple[str, str]]) -> ExtractionPrompt:
        assert self.target
        instructions, spec = self._task.instructions, self._original.reply.answer
        is_bare = self._constraint is not self._original or self.target.view.is_bare
        head = prompts.for_schema(schema, instructions, is_bare)
        if self._reasons_first:
            own = SchemaView(spec) if isinstance(spec, JsonSpec) else None
            is_scalar = own is not None and own.is_bare and not own.choices
            notes = own.notes if own else ""
            head = prompts.for_draft(None if is_scalar else schema, instructions, notes)
        return ExtractionPrompt(head, replies, self._task.is_chat, True)

    def _checked(self, index: int, example: Example) -> Example:
        if self._constraint.calling:
            raise TypeError("examples cannot show tool calls. Put them in a chat, for generate().")
        if self._constraint is not self._original:
            example = example._replace(value={"answer": example.value})
        try:
            if not self.target:
                self._constraint.outputs.parse_text(str(example.value))
                return example
            with suppress(ConstraintError):
                self.target.spec.value(dumps(example.value))
                return example
            # None stands for a value that is left out, too.
            example = example._replace(value=without_nulls(example.value))
            self.target.spec.value(dumps(example.value))
        except ConstraintError as error:
            cause = f"The value of example {index} does not fit the schema. {error}"
            raise ValueError(cause) from None
        return example


def _form(prompt: ExtractionPrompt, constraint: CompiledConstraint) -> Form:
    strings = (leaf.text for _, one in prompt.replies for leaf in leaves(one.encode()))
    is_json = isinstance(constraint.reply.answer, JsonSpec)
    shown = frozenset(map(dumps, filter(None, strings)) if is_json else ())
    return Form(prompt, constraint, prompt.for_text(prompts.BLANK), shown)


def without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: without_nulls(one) for key, one in value.items() if one is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
