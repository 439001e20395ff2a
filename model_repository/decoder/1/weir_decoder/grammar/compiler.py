"""Compiles a `GrammarSpec` in workers, with a cache, and decides where its matchers run.

A matcher cannot be pickled. One that a worker has found to be small is compiled again in this process, off
the engine's thread and without the GIL. Any other stays in a worker of its own.
"""

import hashlib
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec
from cachetools import LRUCache
from llguidance import LLMatcher

from weir_decoder.grammar.fitting import Fitted, fitted
from weir_decoder.grammar.matcher import CompiledGrammar, Parser
from weir_decoder.grammar.metering import HostedMatcher, LocalMatcher, StepBudget
from weir_decoder.grammar.syntax import GrammarSpec
from weir_decoder.grammar.work import SAMPLING_SECONDS, GrammarWork
from weir_decoder.vocabulary import Vocabulary
from weir_decoder.workers.jobs import IN_PROCESS, Jobs, Limit, OverLimit
from weir_formats.arguments.tagged.syntax import Tags
from weir_protocol.errors import WeirError
from weir_protocol.settings.limits import LimitSettings
from weir_protocol.settings.rules import RuleSettings

_CACHED_GRAMMARS = 64
# A grammar may take this share of `max_prepare_mb` to compile. Its host has the rest for the choices' copies.
_MEMORY_SHARE = 4


@dataclass(eq=False)
class _Entry:
    fitted: Fitted
    # Over bytes and over tokens, once they are compiled in this process.
    matchers: tuple[LLMatcher, LLMatcher] | None = None
    # The copies that its host is yet to free.
    dropped: deque[int] = field(default_factory=deque)


class GrammarCompiler:
    """Thread-safe."""

    def __init__(
        self, vocabulary: Vocabulary, settings: RuleSettings, limits: LimitSettings | None = None
    ) -> None:
        self.vocabulary = vocabulary
        self.work = GrammarWork(vocabulary, settings)
        self.alphabet = self.work.alphabet
        self.budget = StepBudget()
        self._limits = limits or LimitSettings()
        self._lock = threading.Lock()
        self._cache = LRUCache[tuple[bytes, str], _Entry | WeirError](_CACHED_GRAMMARS)

    def compile(self, spec: GrammarSpec, salt: str, jobs: Jobs = IN_PROCESS) -> CompiledGrammar:
        """Only requests with the same salt share a grammar, since a hit shows in the time taken."""
        seconds, megabytes = self._limits.max_compile_s, self._limits.max_prepare_mb
        limit = Limit(
            "the schema", "compile", seconds, "max_compile_s", megabytes // _MEMORY_SHARE, spec.field
        )
        entry = self._entry(spec, salt, jobs, limit)
        # It compiles twice, and then computes a first mask.
        hosting = limit._replace(seconds=3 * seconds, setting="3 times max_compile_s", megabytes=megabytes)
        over_bytes, over_tokens = self._parsers(entry, jobs, hosting)
        closing = hosting._replace(seconds=hosting.seconds + SAMPLING_SECONDS)
        syntax = spec.format.calls.syntax
        return CompiledGrammar(
            over_bytes=over_bytes,
            over_tokens=over_tokens,
            field=spec.field,
            relaxed=entry.fitted.relaxed,
            close=partial(self._close, entry.fitted.spec, salt, jobs, closing) if spec.answer else None,
            value_close=syntax.value_close.encode() if spec.in_block and isinstance(syntax, Tags) else b"",
        )

    def _entry(self, spec: GrammarSpec, salt: str, jobs: Jobs, limit: Limit) -> _Entry:
        """A refusal is cached too, since an agent sends the same schemas with every turn."""
        asked = msgspec.json.encode(spec)
        key = hashlib.sha256(asked).digest(), salt
        with self._lock:
            entry = self._cache.get(key)
        if entry is None:
            try:
                entry = _Entry(fitted(partial(jobs.run, self.work.fit, asked, limit=limit)))
            except WeirError as error:
                if error.code != "invalid_request":
                    raise
                entry = error.again()
            with self._lock:
                entry = self._cache.setdefault(key, entry)
        if isinstance(entry, WeirError):
            raise entry.again()
        return entry

    def _parsers(self, entry: _Entry, jobs: Jobs, limit: Limit) -> list[Callable[[], Parser]]:
        text, field = entry.fitted.text, limit.field or ""
        if not entry.fitted.small and (host := jobs.host(entry, self.work.host, text, field, limit=limit)):
            return [partial(HostedMatcher, self.budget, host, self.work, entry.dropped, at) for at in (0, 1)]
        entry.matchers = entry.matchers or self.work.matchers(text, field)
        if not jobs.limited:
            return [each.deep_copy for each in entry.matchers]
        return [partial(LocalMatcher, self.budget, entry, each) for each in entry.matchers]

    def _close(self, spec: bytes, salt: str, jobs: Jobs, limit: Limit, text: bytes) -> bytes | None:
        try:
            return jobs.run(self.work.close, spec, salt, text, limit=limit)
        except OverLimit:
            return None
