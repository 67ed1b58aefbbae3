"""From a schema to the language of its JSON texts, with notes on what is not exact."""

from __future__ import annotations

import itertools
import json
import math
import warnings
from dataclasses import replace
from typing import Any

from constrained_gen import limits
from constrained_gen.automata.json.graph import ArrayRule, Item, Member, Node, ObjectRule, Rule
from constrained_gen.automata.json.language import Language, QuotedValue, depth_of, layout_of
from constrained_gen.automata.json.shortest_values import assign_shortest
from constrained_gen.automata.regular import counted, strings, terms
from constrained_gen.automata.regular.patterns import SchemaPattern
from constrained_gen.automata.regular.shortest import is_empty, shortest
from constrained_gen.automata.regular.substrings import QuoteRule
from constrained_gen.automata.regular.terms import ANY_TEXT, Not, Term, Words, both, negate
from constrained_gen.concurrency import checkpoint
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema.algebra import shapes
from constrained_gen.schema.algebra.document import FALSE, Document, Note, Subschema, reason_of
from constrained_gen.schema.algebra.shapes import NEVER, Demand, Object, Shape, String, join
from constrained_gen.schema.algebra.solver import Solver
from constrained_gen.schema.pointers import keys_of
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.schema.text import is_unicode

_KEY_CLASSES = 24  # combinations of overlapping `patternProperties` that extra keys may have
_COUNTERS = 4
_MOST_REFUSALS = 20


def schema_language(spec: JsonSpec) -> Language:
    """The JSON texts that a schema admits. Raises `UnsupportedSchema` if it cannot be enforced."""
    return _lower(spec)[0]


def _lower(spec: JsonSpec) -> tuple[Language, Document]:
    try:
        schema, others = json.loads(spec.schema), json.loads(spec.documents)
        document = Document(schema, others, spec.ascii_classes, spec.is_typed, spec.now)
        lowering = Lowering(document, spec.key_order)
        root = lowering.run()
        assign_shortest(root, layout_of(spec.whitespace))
    except RecursionError:
        raise UnsupportedSchema(
            "The schema chains too many references or combinators. Flatten it."
        ) from None
    if root.text is None:
        raise lowering.unsatisfiable(root)
    if depth_of(root.text) > limits.REQUIRED_DEPTH:
        raise UnsupportedSchema(
            f"The schema requires over {limits.REQUIRED_DEPTH} levels of nesting. Flatten it."
        )
    for warning in list(document.warnings.values())[:5]:
        warnings.warn(warning, stacklevel=2)
    return Language(root, spec.whitespace, lowering.quotes, document.quote_refusal), document


class Lowering:
    def __init__(self, document: Document, key_order: str):
        self._document = document
        self._solver = Solver(document)
        self._key_order = key_order
        self._nodes: dict[tuple[Demand, bool], Node] = {}
        self._written: dict[Node, list[Term | Rule]] = {}  # before empty options are dropped
        self._queue: list[tuple[Demand, bool]] = []
        self.quotes: dict[Node, QuotedValue] = {}

    def run(self) -> Node:
        root = self._node(shapes.demand(self._document.root, shapes.Mode.MATCH), False)
        for wanted, compared in self._queue:
            solved = self._solver.solve(wanted)
            objects = (shape for shape in solved if isinstance(shape, Object))
            optional = {key for one in objects for key in one.properties.keys() - {*one.required}}
            found = ((shape, self._option(shape, wanted, compared, optional)) for shape in solved)
            options = {shape: option for shape, option in found if option is not None}
            node = self._nodes[wanted, compared]
            node.options = self._written[node] = _merged(list(options.values()))
            if quoted := self._quoted(options, compared):
                self.quotes[node] = quoted
        return root

    def unsatisfiable(self, root: Node) -> UnsupportedSchema:
        """The error for a root without a value. It blames the deepest required value with none."""
        if self._document.dropped:
            site, keyword, text = self._document.dropped
            return self._document.refuse(site, keyword, f"{text}, and no value is left")
        sites = {node: wanted[0][0] for (wanted, _), node in self._nodes.items() if wanted}
        trail = [root]
        cause = "its keywords contradict each other, or leave only values that we never write"
        while len(options := self._written[trail[-1]]) == 1 and not isinstance(options[0], Term):
            rule = options[0]
            needed = list(rule.children()) if rule.low else []
            if isinstance(rule, ObjectRule):
                needed = [member.node for member in rule.members if member.required]
            child = next((node for node in needed if node.text is None), None)
            if child in trail:
                cause = "it requires itself without end; make the recursive part optional"
            elif child is not None and sites[child] is FALSE:
                cause = "it requires a property or item that it also forbids"
            elif child is not None:
                trail.append(child)
                continue
            break
        pointer = self._document.pointer(sites[trail[-1]])
        return UnsupportedSchema(
            f"The schema is unsatisfiable: no value fits {pointer or 'its root'}, because {cause}.",
            pointer=pointer,
        )

    def _refuse(self, wanted: Demand, names: tuple[str, ...], reason: str) -> UnsupportedSchema:
        """Blames the first of these keywords that the value's subschemas have."""
        blamed = ((site, name) for name in names for site, _ in wanted if name in site.contents)
        return self._document.refuse(*next(blamed, (wanted[0][0], names[0])), reason)

    def _node(self, wanted: Demand, compared: bool) -> Node:
        """`compared`: inside an array of unique items, where strings get fewer spellings."""
        key = (NEVER if NEVER[0] in wanted else wanted), compared
        if key not in self._nodes:
            if len(self._nodes) >= limits.SUBSCHEMAS:
                raise UnsupportedSchema(
                    f"The schema has more than {limits.SUBSCHEMAS:,} distinct values. Split it up."
                )
            self._nodes[key] = Node()
            self._queue.append(key)
        return self._nodes[key]

    def _option(
        self, shape: Shape, wanted: Demand, compared: bool, optional: set[str]
    ) -> Term | Rule | None:
        """`optional` has the keys that some alternative of the value declares and does not need."""
        checkpoint()
        if isinstance(shape, shapes.Array):
            return self._array(shape, wanted, compared)
        if isinstance(shape, Object):
            return self._object(shape, wanted, compared, optional)
        if isinstance(shape, shapes.Atom):
            return terms.literal(shape.text)
        if isinstance(shape, shapes.Number):
            term = terms.shared(("number", repr(shape)), shapes.Number.term, shape)
        else:
            assert isinstance(shape, String)
            term = shape.term(compared)
            if not term.simple and shortest(term) is None and not is_empty(term):
                term = counted.determinized_string([term]) or term
            if not term.simple and shortest(term) is None and not is_empty(term):
                reason = "no string that fits was found; simplify its patterns and lengths"
                raise self._refuse(wanted, ("pattern", "format"), reason)
        return term if shortest(term) is not None else None

    def _quoted(self, options: dict[Shape, Term | Rule], compared: bool) -> QuotedValue | None:
        quotes = {one: one.quote for one in options if isinstance(one, String) and one.quote}
        if not quotes:
            return None
        rules = join(self._quote_rule(shape, site) for shape, site in quotes.items())
        others = {shape: option for shape, option in options.items() if shape not in quotes}
        # A quote that names no type is a string, not any value at all.
        is_untyped = len({shape.kind for shape in options}) == len(shapes.EVERYTHING)
        texts = [option for shape, option in others.items() if isinstance(shape, String)]
        kept = _merged(texts if is_untyped else list(others.values()))
        is_only_quote = len(rules) == 1 and not (texts or is_untyped or compared)
        pointer = self._document.pointer(next(iter(quotes.values())), "x-quote")
        return QuotedValue(rules, tuple(kept), pointer, is_only_quote)

    def _quote_rule(self, shape: String, site: Subschema) -> QuoteRule:
        rule, document = shape.quote_rule(), self._document
        document.note("quote", site, "x-quote", "it is copied from the text given as source=")
        if rule.pattern and (rule.high or 0) > limits.QUOTE_MATCH:
            reason = f"beside a pattern or format, the limit on a length is {limits.QUOTE_MATCH:,}"
            document.refuse_quote(site, reason)
        elif rule.pattern and shape.high == math.inf:
            text = f"beside a pattern or format, it has up to {rule.high} characters; set maxLength"
            document.note("narrowed", site, "x-quote", text)
        return rule

    def _array(self, shape: shapes.Array, wanted: Demand, compared: bool) -> Rule:
        counts = shape.counts
        if len(counts) > _COUNTERS:
            reason = f"one array has more than {_COUNTERS} such conditions"
            raise self._refuse(wanted, ("contains",), reason)
        unique = shape.unique and shape.high > 1
        if unique and shape.low > limits.DISTINCT:
            reason = f"at most {limits.DISTINCT} unique items can be required"
            raise self._refuse(wanted, ("minItems",), reason)
        items = []
        for index in range(max([len(shape.prefix), *(count.start for count in counts)]) + 1):
            ways = [
                [(1, count.hit), (0, count.miss)] if index >= count.start else [(0, ())]
                for count in counts
            ]
            choices = []
            for way in itertools.product(*ways):
                needs = join(shape.item(index), *(needs for _, needs in way))
                hits = tuple(hit for hit, _ in way)
                choices.append(Item(self._node(needs, compared or unique), hits))
            items.append(choices)
        high = shape.high if shape.high == math.inf else min(shape.high, limits.REPEAT)
        return ArrayRule(items, shape.low, high, unique, tuple((c.low, c.high) for c in counts))

    def _object(
        self, shape: Object, wanted: Demand, compared: bool, optional: set[str]
    ) -> Rule | None:
        allowed = ANY_TEXT
        if shape.names:
            solved = self._solver.solve(shape.names)
            allowed = terms.alt(*(one.decoded() for one in solved if isinstance(one, String)))
            for site in (one.quote for one in solved if isinstance(one, String) and one.quote):
                reason = "a key cannot be a quote; use a list of objects that have one as a field"
                self._document.refuse_quote(site, reason)
        exempt = (sorted(keys.exempt) for keys, _ in shape.undeclared)
        names, order = join(shape.properties, shape.required, *exempt), self._key_order
        if isinstance(allowed, Words):
            # A dict keyed by an enum declares no order.
            order = order if names else "any"
            names = join(names, sorted(text.decode() for text in allowed.texts))
        required = set(shape.required)
        full = len(required) >= shape.high
        members = []
        for name in names:
            if is_unicode(name) and (allowed is ANY_TEXT or allowed.matches(name.encode())):
                if name in required or not full:
                    node = self._node(shape.value(name), compared)
                    members.append(Member(strings.spellings(name), node, name in required))
            elif name in required:
                return None

        classes, total = ([], True) if full else self._extra_keys(shape, names, allowed, wanted)
        extras = [(strings.quoted(keys), self._node(needs, compared)) for keys, needs in classes]
        few_keys = not total and not all(_endless(keys) for keys, _ in classes)
        if extras and shape.low > len(members) + limits.DISTINCT:
            reason = f"at most {limits.DISTINCT} undeclared keys can be required"
            raise self._refuse(wanted, ("minProperties",), reason)
        low = shape.low if shape.low > len(required) else 0
        high = shape.high if extras or shape.high < len(members) else math.inf
        witnesses = self._witnesses(shape, classes, compared)
        if shape.undeclared and not witnesses:
            return None
        if order == "required" and not optional.isdisjoint(required):
            order = "any"  # or writing such a key early would rule out this alternative
        elif order == "required" and all(member.required for member in members):
            order = "declared"  # the same language, with a simpler grammar
        return ObjectRule(members, extras, low, high, order, few_keys, witnesses)

    def _witnesses(
        self, shape: Object, classes: list[tuple[Term, Demand]], compared: bool
    ) -> list[tuple[Term, Node]]:
        """The undeclared keys, and their values, that meet all of `shape.undeclared`."""
        rules = [rule for rule, _ in shape.undeclared]
        matched = [rule.pattern.term(wide=False) for rule in rules if rule.pattern]
        missed = [negate(one.term(wide=True)) for rule in rules for one in rule.exempt_patterns]
        wanted = join(*(value for _, value in shape.undeclared))
        found = []
        for keys, needs in classes if rules else ():
            term = both(keys, *matched, *missed)
            # If such keys could run out, the object might have no way to close.
            if _has_many(term):
                found.append((strings.quoted(term), self._node(join(needs, wanted), compared)))
        return found

    def _extra_keys(
        self, shape: Object, names: tuple[str, ...], allowed: Term, wanted: Demand
    ) -> tuple[list[tuple[Term, Demand]], bool]:
        """Undeclared keys, sorted by the patterns that they match; and whether any key will do."""
        named = join(*((keys.pattern, *keys.exempt_patterns) for keys, _ in shape.blankets))
        patterns = [pattern for pattern in named if pattern is not None]

        def needs(matched: tuple[SchemaPattern, ...]) -> Demand:
            return join(*(value for keys, value in shape.blankets if keys.covers(matched)))

        if isinstance(allowed, Words) or (not patterns and NEVER[0] in needs(())):
            return [], True
        undeclared = negate(terms.words(name.encode(errors="ignore") for name in names))
        classes: list[tuple[tuple[SchemaPattern, ...], Term]] = [((), allowed)]
        for pattern in patterns:
            narrow, wide = pattern.term(wide=False), pattern.term(wide=True)
            split = [(matched, both(keys, negate(wide))) for matched, keys in classes]
            split += [
                ((*matched, pattern), narrow if keys is ANY_TEXT else both(keys, narrow))
                for matched, keys in classes
            ]
            classes = [entry for entry in split if shortest(entry[1]) is not None]
            if len(classes) > max(_KEY_CLASSES, len(patterns) + 1):
                classes.sort(key=lambda entry: len(entry[0]))
                del classes[max(_KEY_CLASSES, len(patterns) + 1) :]
                text = "keys that match many patterns at once are not generated"
                self._document.note("narrowed", wanted[0][0], "patternProperties", text)
        found = [(both(keys, undeclared), needs(matched)) for matched, keys in classes]
        kept = [
            (keys, value)
            for keys, value in found
            if NEVER[0] not in value and shortest(keys) is not None
        ]
        certain = not patterns or all(self._solver.solve(value) for _, value in kept)
        return kept, allowed is ANY_TEXT and len(kept) == len(found) and certain


def _merged(options: list[Term | Rule]) -> list[Term | Rule]:
    """Joins literals into one term, and hard patterns into one DFA, for a long `anyOf`."""
    texts = [one for one in options if isinstance(one, Term) and _is_intersection(one)]
    if counted.is_hard(texts) and (joined := counted.determinized_string(texts)):
        options = [one for one in options if one not in texts]
        options += [] if joined is terms.NOTHING else [joined]
    literals = [option for option in options if isinstance(option, Words)]
    others = dict.fromkeys(option for option in options if not isinstance(option, Words))
    return [terms.alt(*literals), *others] if literals else list(others)


def _is_intersection(term: Term) -> bool:
    return counted.is_string(term) and not term.simple and not counted.holds_counted(term)


def _has_many(term: Term) -> bool:
    """Whether some character of a match can be repeated at length, which gives very many."""
    text = shortest(both(term, terms.repeat(terms.ANY_CHAR, len(shortest(term) or b"") + 4))) or b""
    return any(term.matches(text[:i] + text[i : i + 1] * 32 + text[i:]) for i in range(len(text)))


def _endless(term: Term) -> bool:
    """Whether every start of a match has endless ways to go on, as far as its form shows."""
    if isinstance(term, terms.Repeat):
        return term.high is None
    if isinstance(term, terms.Cat):
        return _endless(term.parts[-1])
    if isinstance(term, terms.Both):
        kept = [p for p in term.parts if not (isinstance(p, Not) and isinstance(p.parts[0], Words))]
        return len(kept) == 1 and _endless(kept[0])
    return isinstance(term, terms.Alt) and all(map(_endless, term.parts))


def report(spec: JsonSpec) -> tuple[list[Note], str | None]:
    """Every keyword that is refused, narrowed or only an annotation, and the shortest output.

    That output is None if anything is refused. Compiling stops at the first refusal, so that
    keyword is taken out to find the next.
    """
    schema = json.loads(spec.schema)
    refused: list[Note] = []
    while len(refused) < _MOST_REFUSALS:
        try:
            language, document = _lower(replace(spec, schema=json.dumps(schema)))
            language.check_quotes()
        except UnsupportedSchema as error:
            refused.append(Note("refused", error.pointer or "", reason_of(error)))
            if not (error.keyword and error.pointer and _remove(schema, error.pointer)):
                break
        else:
            notes = sorted(document.notes(), key=lambda note: note.kind != "narrowed")
            return refused + notes, None if refused else (language.root.text or b"").decode()
    return refused, None


def _remove(schema: Any, pointer: str) -> bool:
    *path, last = keys_of(pointer)
    for part in path:
        schema = schema[int(part) if isinstance(schema, list) else part]
    found = last in schema
    schema.pop(last, None)
    return found
