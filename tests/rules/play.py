"""A turn joined to its postprocess, with real tokenizers and grammars and a scripted sampler."""

from functools import cache

from transformers import AutoTokenizer

from weir_decoder.grammar.compiler import Grammars
from weir_decoder.rules.turn import Turn
from weir_decoder.vocabulary import Vocabulary
from weir_postprocess.choice import Choice
from weir_protocol.deltas import join
from weir_protocol.frames import Framing, Opening, Piece
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings
from weir_protocol.settings.rules import RuleSettings

SINGLE, SEVERAL = "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2-135M-Instruct"
THINKING = {"starts_in_thinking": True}
NO_TEXT_GUARDS = {"semantic_loop_sentences": 0, "line_loop_count": 0}


@cache
def load(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    return Vocabulary(tokenizer, len(tokenizer), [tokenizer.convert_tokens_to_ids("<|im_start|>")])


@cache
def grammars(words):
    return Grammars(words, RuleSettings())


def allows(mask, token):
    if mask.forced is not None:
        return token == mask.forced
    return token not in mask.banned and (
        mask.allowed is None or bool(mask.allowed[token // 32] >> token % 32 & 1)
    )


def ramble(count, end=""):
    """That many words, of one token each, in which nothing repeats."""
    return "".join(f" {word}" for word in _plain_words()[:count]) + end


@cache
def _plain_words():
    texts = set(load(SINGLE).texts)
    return [
        text[1:].decode()
        for text in load(SEVERAL).texts
        if len(text) > 5 and text[:1] == b" " and text[1:].isalpha() and text.islower() and text in texts
    ]


class Play:
    def __init__(self, words, *, framing=(), raw=False, settings=(), room=8000, grammar=True, **options):
        self.words = words
        options, settings = read_options(options), read_settings(dict(settings))
        json_answer = options.response_format is not None
        framing = None if raw else Framing(json_answer=json_answer, **dict(framing))
        grammar = grammars(words).build(options, framing) if grammar else None
        self.turn = Turn(options, framing, words, settings.rules, room, grammar)
        self.opening = Opening(Request(options=options), framing, settings.stages, 1)
        self.choice = Choice(self.opening, 0)
        self.deltas = []
        self.sent = []

    def take(self, token, probability=0.0):
        turn, before = self.turn, list(self.turn.tokens)
        standing = turn.take(token, probability)
        assert turn.tokens[:standing] == before[:standing]
        assert turn.tokens[: turn.released][: len(self.sent)] == self.sent, "a sent token was taken back"
        news = range(len(self.sent), turn.released)
        piece = Piece(0, [turn.tokens[i] for i in news], [turn.text_of(i) for i in news], ending=turn.ending)
        self.sent += piece.ids
        self.deltas += self.choice.feed(piece)
        return standing

    def write(self, text, probability=0.0):
        """Samples this text, which the masks must allow, until it runs out or the rules step in."""
        for token in self.words.encode(text):
            mask, length = self.turn.mask(), len(self.turn.tokens)
            if self.turn.ending or mask.forced not in (None, token):
                break
            assert allows(mask, token), f"{self.words.texts[token]} is masked after {self.raw[-40:]!r}"
            self.take(token, probability)
            if len(self.turn.tokens) <= length:
                break
        return self

    def obey(self):
        """Takes forced tokens for as long as there are any."""
        while not self.turn.ending and (token := self.turn.mask().forced) is not None:
            self.take(token)
        return self

    def stop(self):
        self.take(self.words.main_eos)
        return self

    def may(self, text):
        return allows(self.turn.mask(), self.words.encode(text)[0])

    @property
    def may_stop(self):
        return allows(self.turn.mask(), self.words.main_eos)

    @property
    def raw(self):
        return b"".join(map(self.turn.text_of, range(len(self.turn.tokens)))).decode(errors="replace")

    @property
    def shown(self):
        return "".join(delta.content for delta in self.deltas)

    @property
    def reply(self):
        return join(self.deltas)


def replayed(words, text, end="eos", **kwargs):
    return Play(words, replay={"text": text, "end": end}, **kwargs).obey()


def replay(words, text, end="eos", **kwargs):
    return replayed(words, text, end, **kwargs).reply
