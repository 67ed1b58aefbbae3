"""The stages of tool calls in a format that was learnt from a chat template."""

from __future__ import annotations

import json
import re
from dataclasses import replace

from constrained_gen.automata.regular.patterns import parse
from constrained_gen.automata.regular.substrings import Source
from constrained_gen.automata.regular.terms import literal
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.backends.languages import json_language
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.schema.replies import (
    CALL_ID,
    INDEX,
    NAME,
    CallFormat,
    Calling,
    leading_tag,
)
from constrained_gen.schema.tools import Tool, blaming
from constrained_gen.structural.arguments import ArgumentsReader
from constrained_gen.structural.formats import CallStarts
from constrained_gen.structural.inner import ArgumentsGrammar
from constrained_gen.structural.stages import (
    END,
    Alternatives,
    Arguments,
    Commit,
    Event,
    Part,
    Stage,
    Tags,
    Text,
    one_of,
)
from constrained_gen.structural.styles import Rules, rules_of

_SLOTS = {CALL_ID: "[a-zA-Z0-9_-]{1,48}", INDEX: "[0-9]{1,4}"}
_OPEN_TAG = re.compile(r"<[\w:]{4,}[^<>]*")  # with the name in it, as in <function=name>
_SLOT = re.compile(f"([{NAME}{CALL_ID}{INDEX}])")


def call_starts(
    calling: Calling,
    format: CallFormat,
    engine: str,
    ids: TokenClasses,
    tags: Tags,
    has_lead: bool,
    source: Source | None,
) -> CallStarts:
    """`has_lead`: an answer begins with a tag too, and then holds no call."""
    endings = dict.fromkeys(tags.before_eos(text) for text in format.endings)
    after = Alternatives([Alternatives([tags.exact(text, END) for text in endings])], loops=True)
    if format.style:
        rules = rules_of(format.style, calling.tools[0].arguments.whitespace)
        bodies = [_styled(tool, rules, ids, tags, after, source) for tool in calling.tools]
        _check_names(calling.tools, format.head[1:] or format.style.first + format.style.empty[:1])
    else:
        close = tags.exact(format.close, after)
        parts = (Part(ArgumentsGrammar(tool, engine, ids, source), close) for tool in calling.tools)
        bodies = [Commit(Event.CALL, part) for part in parts]

    def calls(before: str, head: str) -> Stage:
        is_quoted = (format.opening + head).partition(NAME)[0].endswith('"') and not format.style
        pairs = zip((_spelt(one.name, is_quoted) for one in calling.tools), bodies, strict=True)
        named = {name: _filled(head[1:], name, tags, body) for name, body in pairs}
        return _filled(before, "", tags, one_of(named))

    separator = format.separator
    if calling.parallel and separator is not None and tags.before_eos(separator) == separator:
        after.options.append(calls(separator, format.head))
    starts = CallStarts([], [])
    for opening, head in ((format.opening, format.head), *format.variants):
        tag = leading_tag(opening) or opening * bool(_OPEN_TAG.fullmatch(opening))
        tag = "" if has_lead else tag
        if tag:
            call = Commit(Event.CALL, calls(opening[len(tag) :], head))
            starts.at_start.append(Text(parse("[ \n]{0,2}"), tags.exact(tag, call)))
            starts.in_text.extend(tags.triggers(tag, call))
        else:  # it is a call only once a known name and what follows that have come
            starts.at_start.append(calls(opening, head))
            starts.in_text.extend(starts.at_start[-1:] if opening.strip() and not has_lead else [])
    return starts


def _filled(text: str, name: str, tags: Tags, then: Stage) -> Stage:
    for piece in filter(None, reversed(_SLOT.split(text))):
        if piece in _SLOTS or piece == NAME:
            then = Text(literal(name) if piece == NAME else parse(_SLOTS[piece]), then)
        else:
            then = tags.exact(piece, then)
    return then


def _spelt(name: str, is_quoted: bool) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1] if is_quoted else name


def _styled(
    tool: Tool, rules: Rules, ids: TokenClasses, tags: Tags, then: Stage, source: Source | None
) -> Stage:
    """The first byte or tag behind the name tells that the name is whole."""
    with blaming(tool.name):
        language = json_language(ids.vocabulary, replace(tool.arguments, whitespace="compact"))
        language = language.with_source(source) if source and language.has_quotes else language
    start, options = ArgumentsReader(rules, language, tags.count).start(exact=False), {}
    for text in start.literals:
        token = min(tags.starting([text]), default=None)
        first = text.decode()[0].encode() if token is None else tags.names[token]
        if (cursor := start.feed(first)) and (exact := start.reader.start(exact=True).feed(first)):
            stage = Arguments(tool.name, first, cursor, max(cursor.cost, exact.cost), tags, then)
            options[first] = tags.exact(first.decode(), Commit(stage, stage))
    return Alternatives(list(options.values()))


def _check_names(tools: tuple[Tool, ...], following: str) -> None:
    for tool in tools:
        if marks := {following[0], following[-1], "<"} & set(tool.name) - set("_-."):
            raise ConstraintError(
                f"The model's calls have no {min(marks)!r} in a name. Rename {tool.name!r}."
            )
