"""Compiling for llguidance, and running its matcher: also after a failure, and on many rows."""

from __future__ import annotations

import itertools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple, TypeVar

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from constrained_gen.automata.context_free.lark_reader import read_ambiguous
from constrained_gen.automata.json.language import Language
from constrained_gen.concurrency import cached_property
from constrained_gen.container import usable_cores
from constrained_gen.errors import ConstraintError, UnsupportedSchema
from constrained_gen.grammar.backends import base
from constrained_gen.grammar.backends.base import Grammar, Matcher, TokenBitmask
from constrained_gen.grammar.backends.checked import CheckedGrammar, checked
from constrained_gen.grammar.backends.earley import EarleyGrammar
from constrained_gen.grammar.backends.languages import language_of
from constrained_gen.grammar.backends.llguidance.lark_writer import has_patterns, write
from constrained_gen.grammar.backends.llguidance.token_cache import CachingGrammar
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec, LarkSpec, RegexSpec
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

# Forcing would narrow a mask to one tokenisation of the text that must come next.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_limits = partial(
    LLParserLimits,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=20_000_000,
    max_lexer_states=1_000_000,
    max_grammar_size=2_000_000,
    verbose_errors=False,
)
_LIMITS = _limits(max_items_in_row=50_000, step_max_items=2_000_000)
# llguidance cannot roll these back.
_IRREVERSIBLE = re.compile(r"[\[,]\s*(stop|max_tokens)\s*=")
_LITERAL = re.compile(r'"(?:[^"\\\n]|\\.)*"i?|/(?:[^/\\\n]|\\.)+/[a-z]*')
_RANGE = re.compile(rf"{_LITERAL.pattern}|~ *(\d+)\.\.(\d+)")
_GROUP = re.compile(r"\([^()\[\]]*\)|\[[^()\[\]]*\]")
_OPTIONALS = re.compile(r"(?:\b\w+[?*] *)+")
_OPTIONAL_PARTS = 1000
_SURE_LENGTH = 10_000  # characters; without patterns, a shorter grammar of ours reaches no limit
# Copies of a matcher share one lexer, which only grows, so it is replaced now and then.
_COPIES_PER_LEXER = 4096

T = TypeVar("T")
_STACK_BYTES = 255 << 20  # Windows takes no more; pages that are never touched cost nothing
_sizing = threading.Lock()
_FEWEST_ROWS = 24  # for fewer, waking the threads takes longer than they save
_MOST_THREADS = 8


def compile_grammar(
    spec: JsonSpec | RegexSpec | ChoiceSpec | LarkSpec, vocabulary: Vocabulary
) -> Grammar:
    if isinstance(spec, LarkSpec):
        _check_optional_parts(spec.grammar)
        _warn_of_lazy_repeats(spec.grammar)
        return _lark_grammar(spec.grammar, vocabulary)
    language = language_of(spec, vocabulary)
    text, is_hard = write(language), has_patterns(language)
    is_sure = not is_hard and len(text) < _SURE_LENGTH
    grammar: Grammar = LarkGrammar(text, vocabulary, language, may_fail=not is_sure)
    if is_hard:
        grammar = RetryingGrammar(grammar, language, vocabulary)
    if not language.needs_check:
        grammar = CachingGrammar(grammar, language, vocabulary)
    return checked(grammar, language, vocabulary, counts_lengths=True)


def _lark_grammar(text: str, vocabulary: Vocabulary) -> Grammar:
    # llguidance 1.7 takes the `1.` of `~1..2` for a number.
    text = _RANGE.sub(lambda one: f"{{{one[1]},{one[2]}}}" if one[1] else one[0], text)
    grammar = LarkGrammar(text, vocabulary)
    if (found := read_ambiguous(text)) is None:
        return grammar
    if isinstance(found, str):
        return LarkGrammar(text, vocabulary, fault=found)
    return EarleyGrammar(found, vocabulary)


def _warn_of_lazy_repeats(text: str) -> None:
    for regex in (found for found in _LITERAL.findall(text) if found.startswith("/")):
        if re.search(r"[*+?}]\?", re.sub(r"\\[pPx]\{\w*\}|\\.|\[(?:\\.|[^]\\])*\]", "x", regex)):
            warnings.warn(
                f"The grammar is in llguidance's dialect, which reads the lazy repeat in "
                f"{regex:.60} as greedy. Use [lazy] on a rule, or write plain Lark.",
                stacklevel=2,
            )


def _check_optional_parts(text: str) -> None:
    """llguidance takes minutes over a long run of them."""
    bare = _LITERAL.sub("x", text)
    for _ in range(20):  # groups, from the innermost out
        bare = _GROUP.sub(lambda group: _as_one_part(group[0]), bare)
    _as_one_part(bare)


def _as_one_part(group: str) -> str:
    if any(len(re.findall("[?*]", run)) > _OPTIONAL_PARTS for run in _OPTIONALS.findall(group)):
        raise ConstraintError(
            f"The grammar has over {_OPTIONAL_PARTS} optional parts in a row, which is too many "
            "for llguidance's dialect. Write it in plain Lark, or use a repeat."
        )
    return " x?" if group[:1] == "[" else " x"


class LarkGrammar(Grammar):
    """With a `fault` it is known to be ambiguous, so it gives up early and says that.

    Unless it `may_fail`, another thread compiles it, or else the first row that needs it.
    """

    def __init__(
        self,
        text: str,
        vocabulary: Vocabulary,
        language: Language | None = None,
        fault: str = "",
        may_fail: bool = True,
    ):
        self.language, self.fault = language, fault
        self.reversible = language is not None or not _IRREVERSIBLE.search(text)
        self.literals = () if language else _literals(text)
        self._text = text + _OPTIONS
        # llguidance recurses once for each rule in a chain, and most threads have small stacks.
        self.shallow = self._text.count("\n") <= 100
        self._tokenizer = _tokenizer(vocabulary)
        self._copies = itertools.count(1)
        self._start: LLMatcher | None = None
        if may_fail:
            self.renew()
        elif self.shallow and (threads := _threads(vocabulary, os.getpid())):
            with suppress(RuntimeError):  # the interpreter is shutting down
                threads.compiling.submit(self._compiled)  # llguidance releases the GIL

    def matcher(self) -> Matcher:
        if next(self._copies) % _COPIES_PER_LEXER == 0:
            self.renew()
        return LarkMatcher(self, self.start(), [])

    def start(self) -> LLMatcher:
        return self._compiled().deep_copy()

    def _compiled(self) -> LLMatcher:
        return self._start or self.renew()

    def renew(self) -> LLMatcher:
        """Compile it, for a fresh lexer."""
        limits = _LIMITS
        if self.fault:  # work grows with the cube of a row's items, and a long grammar has more
            limits = _limits(max_items_in_row=250 + len(self._text) // 4, step_max_items=100_000)
        build = partial(LLMatcher, self._tokenizer, self._text, log_level=0, limits=limits)
        inner = build() if self.shallow else _on_large_stack(build)
        if inner.is_error():
            kind = ConstraintError if self.language is None else UnsupportedSchema
            too_large = "grammar.symbols.len()" in _message(inner)
            cause = "it has over 65,000 symbols; split it up" if too_large else _message(inner)
            raise kind(f"The grammar does not compile: {cause}")
        if ignored := inner.get_grammar_warnings():
            raise ConstraintError(f"Part of the grammar would be ignored: {'; '.join(ignored)}")
        self._start = inner
        return inner


class LarkMatcher(Matcher):
    def __init__(self, grammar: LarkGrammar, inner: LLMatcher, taken: list[int]):
        self._grammar, self._inner, self._taken = grammar, inner, taken

    def accept_token(self, token: int) -> bool:
        if self._inner.try_consume_tokens([token]):
            self._taken.append(token)
            return True
        self._check()
        return False

    def accept_tokens(self, tokens: Sequence[int]) -> bool:
        count = self._inner.try_consume_tokens(list(tokens))
        self._check()
        self._taken += tokens[:count]
        if count < len(tokens):
            self.rollback(count)
        return count == len(tokens)

    def rollback(self, count: int) -> None:
        if not count:
            return
        del self._taken[-count:]
        if self._grammar.reversible:
            self._inner.rollback(count)
        else:
            self._inner = self._grammar.start()
            self._inner.try_consume_tokens(self._taken)
        self._check()

    def fork(self) -> Matcher:
        return LarkMatcher(self._grammar, self._inner.deep_copy(), self._taken.copy())

    def fill_bitmask(self, row: TokenBitmask) -> None:
        self._inner.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        self._check()

    @property
    def accepting(self) -> bool:
        accepting = self._inner.is_accepting()
        if not accepting:
            self._check()
        return accepting

    @property
    def native(self) -> LLMatcher | None:
        return self._inner if self._grammar.shallow else None

    def _check(self) -> None:
        # llguidance never raises: a failed matcher just allows EOS from then on.
        if self._inner.is_error():
            self._grammar.renew()  # the shared lexer may be what failed
            message, remedy = _message(self._inner), "Make the grammar simpler or less ambiguous"
            if message == "NoExtensionBias":
                message, remedy = "no text can follow", "Check that every rule has a way to end"
            elif self._grammar.fault:
                raise ConstraintError(self._grammar.fault)
            raise ConstraintError(
                f"llguidance failed after {len(self._taken)} tokens: {message}. {remedy}."
            )


def _literals(text: str) -> list[bytes]:
    """Quoted strings, and the literal parts of regexes."""
    found = re.findall(r'"((?:[^"\\\n]|\\.)+)"|/((?:[^/\\\n]|\\.)+)/', text)
    runs = (run for a, b in found for run in [a, *re.split(r"(?<!\\)[.*+?()|\[\]{}]", b)])
    texts = (
        re.sub(r"\\(.)", lambda m: {"n": "\n", "t": "\t"}.get(m[1], m[1]), run) for run in runs
    )
    return [run.encode() for run in dict.fromkeys(texts) if len(run) > 1][:200]


def _message(inner: LLMatcher) -> str:
    lines = inner.get_error().partition("<backtrace>")[0].splitlines()
    ours = (_OPTIONS.strip(), "<non-verbose/>")
    return "\n".join(line for line in lines if not line.endswith(ours)).strip()


@per_vocabulary(1)
def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    # A leading 0xFF, which UTF-8 never holds, would mark the token as special.
    table = [b"" if b"\xff" in data else data for data in vocabulary.table]
    source = _Source(
        tokens=[*table, b"<eos>"],
        eos_token_id=len(table),
        bos_token_id=None,
        special_token_ids=[len(table)],
        first_byte=len(vocabulary),
    )
    return LLTokenizer(TokenizerWrapper(source))


class _Source(SimpleNamespace):
    def __call__(self, data: bytes) -> list[int]:
        return [self.first_byte + byte for byte in data]


def _on_large_stack(function: Callable[[], T]) -> T:
    """For native code that recurses deeply. Overflowing the stack would kill the process."""
    with ThreadPoolExecutor(1) as pool:
        # The size is a setting of the process, so it holds only while this thread starts.
        with _sizing:
            before = threading.stack_size(_STACK_BYTES)
            try:
                future = pool.submit(function)
            finally:
                threading.stack_size(before)
        return future.result()


class RetryingGrammar(base.WrappingGrammar):
    """Lets a row go on after llguidance has reached one of its limits, as hard patterns make it."""

    _has_failed = False

    def matcher(self) -> Matcher:
        return self.fall_back() if self._has_failed else RetryingMatcher(self)

    def fall_back(self) -> Matcher:
        self._has_failed = True
        return self._fallback.matcher()

    @cached_property
    def _fallback(self) -> Grammar:
        """Slower, since it leaves the patterns to our own check."""
        language, vocabulary = self.language, self.vocabulary
        loose = LarkGrammar(write(language, without_patterns=True), vocabulary, language)
        return CheckedGrammar(loose, language, vocabulary, relaxed=False, exact=True)


class RetryingMatcher(base.WrappingMatcher[int]):
    def __init__(self, grammar: RetryingGrammar):
        super().__init__(grammar.inner.matcher(), [])
        self._grammar = grammar

    def accept_tokens(self, tokens: Sequence[int]) -> bool:
        accepted = self._retry(lambda inner: inner.accept_tokens(tokens))
        self._stack += tokens if accepted else ()
        return accepted

    def rollback(self, count: int) -> None:
        self._retry(lambda inner: inner.rollback(count))
        del self._stack[len(self._stack) - count :]

    def fill_bitmask(self, row: TokenBitmask) -> None:
        self._retry(lambda inner: inner.fill_bitmask(row))

    @property
    def accepting(self) -> bool:
        return self._retry(lambda inner: inner.accepting)

    def _retry(self, call: Callable[[Matcher], T]) -> T:
        try:
            return call(self._inner)
        except ConstraintError as error:
            failure = error
        # A fresh lexer may do: the one that failed held the states of earlier rows too.
        for replacement in (self._grammar.inner.matcher, self._grammar.fall_back):
            try:
                self._inner = replacement()
                if self._inner.accept_tokens(self._stack):
                    return call(self._inner)
            except ConstraintError as error:
                failure = error
        raise failure


def precompute_masks(matchers: Iterable[Matcher], most: int, vocabulary: Vocabulary) -> None:
    """Make each one's next `fill_bitmask` quick: llguidance remembers a matcher's last mask.

    There are at `most` so many.
    """
    if most < _FEWEST_ROWS:
        return
    natives = [native for matcher in matchers if (native := matcher.native) is not None]
    if len(natives) >= _FEWEST_ROWS and (threads := _threads(vocabulary, os.getpid())):
        masks: NDArray[np.int32] = np.empty((len(natives), vocabulary.words), np.int32)
        jobs = [(native, index) for index, native in enumerate(natives)]
        threads.masking.unsafe_compute_mask_ptr(
            jobs, masks.ctypes.data, masks.strides[0], len(masks)
        )


class _Threads(NamedTuple):
    masking: LLExecutor
    compiling: ThreadPoolExecutor


@per_vocabulary(4)
def _threads(vocabulary: Vocabulary, process: int) -> _Threads | None:
    """For each process, since a fork does not take threads along. None on few cores."""
    count = min(usable_cores() // 2, _MOST_THREADS)
    return _Threads(LLExecutor(count), ThreadPoolExecutor(count)) if count > 1 else None
