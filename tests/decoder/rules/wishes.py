"""A model that wants one output and, once overruled, goes on as near to a good one as its mask lets it."""

import random
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from tests.formats.models import ASK
from weir_decoder.workers.jobs import IN_PROCESS, Jobs
from weir_offline.pipeline import Choice
from weir_postprocess.choice import ChoiceProcessor
from weir_protocol.options import read_options
from weir_protocol.request import Request

_WAYS_OUT = ['"', "}", "]", ")", "<", "/", ",", ":", "1", "'"]
_STRAYS = [*"\"'\\{}[](),:=<>/ \nx7é", "true", '""']


class OnThreads(Jobs):
    def __init__(self, threads):
        self.submit = threads.submit


class Later(Jobs):
    """Workers that do nothing until they are told to."""

    def __init__(self):
        self.jobs = []

    def submit(self, work, /, *args):
        self.jobs.append((future := Future(), work, args))
        return future

    def work(self):
        future, work, args = self.jobs.pop(0)
        future.set_result(work(*args))


class Wish:
    def __init__(self, parser, wanted, good):
        """`wanted` is tokens, and `good` is text with its control tokens spelled out."""
        self._parser, self.vocabulary, self.wanted = parser, parser.decoder.vocabulary, wanted
        self._good = self.spelled(parser.tokens_of(good))
        self._ways_out = [self.vocabulary.encode(text)[0] for text in _WAYS_OUT]

    def spelled(self, tokens):
        return b"".join(map(self.vocabulary.spelling, tokens))

    def ranked(self, tokens):
        """The next tokens that it likes best. After them, it likes low ids."""
        own = self.wanted[len(tokens) :][:1] if tokens == self.wanted[: len(tokens)] else []
        text, at = self.spelled(tokens), 0
        if self._good.startswith(text):
            at = len(text)
        else:
            tails = (text[-size:] for size in (96, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1))
            at = next((self._good.rfind(tail) + len(tail) for tail in tails if tail in self._good), -1)
        rest = self._good[at:][:80] if at >= 0 else b""
        if rest[:1] and rest[0] & 0xC0 == 0x80:
            near = [self.vocabulary.texts.index(rest[:1])]
        else:
            near = self._parser.tokens_of(rest.decode(errors="ignore"))[:1]
        return list(dict.fromkeys([*own, *near, self.vocabulary.main_eos, *self._ways_out]))

    def draw(self, tokens, mask):
        if mask.forced is not None:
            return mask.forced
        liked = next(filter(mask.allows, self.ranked(tokens)), None)
        return int(np.argmax(mask.table(self.vocabulary.size))) if liked is None else liked


@dataclass
class Outcome:
    reply: object
    tokens: list
    outcomes: list

    def noted(self, name):
        return [each.detail for each in self.reply.interventions if each.name == name]


def granted(decoder, wish, options, workers=None, most_draws=None):
    """Runs the turn to its end, and checks at each step what a backend relies on.

    After `most_draws` it is cut short, as at a remote engine's limit of resubmissions.
    """
    request = Request(messages=ASK, options=read_options(options))
    header, [generation] = decoder.prepare(request, "", dumped=True, jobs=workers or IN_PROCESS)
    choice, turn = Choice(generation, ChoiceProcessor(header, 0)), generation.turn
    for _ in range(4 * min(turn.max_tokens, 2000) + 8):
        before = list(turn.tokens)
        if turn.waiting:
            workers.work()
            kept = generation.resume()
        elif generation.draws == most_draws:
            kept = turn.cut_short()
        else:
            kept = generation.take(wish.draw(before, turn.mask()), (-1.0, []))
        assert len(choice.sent) <= kept <= min(len(before), len(turn.tokens)), "a sent token was taken back"
        assert turn.tokens[:kept] == before[:kept]
        assert turn.ending or turn.waiting or len(turn.tokens) <= kept + 1, "tokens that no model computed"
        if chunk := generation.next_chunk():
            choice.sent += chunk.ids
            choice.deltas += choice.processor.feed(chunk)
            assert not options.get("logprobs") or [each.id for each in chunk.logprobs] == chunk.ids
        if choice.processor.finished:
            return Outcome(choice.reply, choice.sent, list(choice.processor.call_outcomes()))
    raise AssertionError(f"the turn never ends: {wish.spelled(turn.tokens)!r}")


def mutated(parser, text, chance: random.Random):
    """The tokens of this output after one slip of the pen."""
    kind = chance.choice(["drop", "double", "swap", "insert", "end"])
    by_token = chance.random() < 0.4
    parts = parser.tokens_of(text)[:-1] if by_token else list(text)
    marks = [at for at, part in enumerate(parts) if by_token or not (part.isalpha() or part == " ")]
    at = chance.choice(marks) if chance.random() < 0.7 else chance.randrange(len(parts))
    stray = chance.choice(_STRAYS)
    stray = parser.decoder.vocabulary.encode(stray) if by_token else [stray]
    parts = {
        "drop": parts[:at] + parts[at + 1 :],
        "double": parts[: at + 1] + parts[at:],
        "swap": parts[:at] + parts[at : at + 2][::-1] + parts[at + 2 :],
        "insert": parts[:at] + stray + parts[at:],
        "end": parts[:at],
    }[kind]
    return [*parts, parser.tokens_of(text)[-1]] if by_token else parser.tokens_of("".join(parts))
