"""A turn joined to its postprocess, with real tokenizers and grammars and a scripted sampler."""

import math
from functools import cache

from transformers import AutoTokenizer

from harness.playback import Playback
from weir_decoder.grammar.compiler import GrammarCompiler
from weir_decoder.grammar.request import RequestGrammars
from weir_decoder.vocabulary import Vocabulary
from weir_decoder.workers.jobs import IN_PROCESS
from weir_formats.parser_config import ParserConfig
from weir_protocol.deltas import join
from weir_protocol.options import read_options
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
    return GrammarCompiler(words, RuleSettings())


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


def whole_mask(turn):
    """The mask after a refusal, which bans all that the rules would refuse."""
    refused_at, turn._refused_at = turn._refused_at, len(turn.tokens)
    mask, turn._refused_at = turn.mask(), refused_at
    return mask


class Play:
    """The server's guard `level` is eager unless a test says otherwise, since that one has every rule."""

    def __init__(
        self,
        words,
        *,
        parser_config=(),
        raw=False,
        settings=(),
        room=8000,
        grammar=True,
        level="eager",
        workers=IN_PROCESS,
        **options,
    ):
        self.words = words
        options, settings = read_options(options), read_settings({"guards": level, **dict(settings)})
        json_answer = options.response_format is not None
        parser_config = None if raw else ParserConfig(json_answer=json_answer, **dict(parser_config))
        grammar = RequestGrammars(grammars(words), options, parser_config, workers) if grammar else None
        self._playback = Playback(words, options, parser_config, settings, room=room, grammar=grammar)
        self.turn, self.header = self._playback.turn, self._playback.header
        self.processor = self._playback.choice.processor
        self.deltas, self.sent = self._playback.choice.deltas, self._playback.choice.sent

    def take(self, token, probability=0.0):
        """Returns how many of the earlier tokens the rules kept."""
        turn, before, sent = self.turn, list(self.turn.tokens), list(self.sent)
        kept, take = [len(before)], turn.take
        turn.take = lambda *offered: kept.append(take(*offered)) or kept[-1]
        self._playback.script.write([token], (math.log(probability) if probability else -math.inf, []))
        self._playback.pipeline.step()
        del turn.take
        assert turn.tokens[: kept[-1]] == before[: kept[-1]]
        assert turn.tokens[: turn.released][: len(sent)] == sent, "a sent token was taken back"
        return kept[-1]

    def write(self, text, probability=0.0):
        """Samples this text, which the masks must allow, until it runs out or the rules step in."""
        for token in self.words.encode(text):
            mask, length = whole_mask(self.turn), len(self.turn.tokens)
            if self.turn.ending or mask.forced not in (None, token):
                break
            assert mask.allows(token), f"{self.words.texts[token]} is masked after {self.raw[-40:]!r}"
            self.take(token, probability)
            if len(self.turn.tokens) <= length:
                break
        return self

    def want(self, text):
        """Offers this text, as a model with no mask would, until it runs out or the rules step in."""
        for token in self.words.encode(text):
            length = len(self.turn.tokens)
            self.take(token)
            if self.turn.ending or self.turn.waiting or len(self.turn.tokens) != length + 1:
                break
        return self

    def overrules(self, text=None):
        """Whether the rules refuse this text, or else an EOS."""
        before = sum(each.name == "overruled" for each in self.turn.interventions)
        self.stop() if text is None else self.want(text)
        return sum(each.name == "overruled" for each in self.turn.interventions) > before

    def go_on(self, whole):
        """Writes the rest of this output."""
        assert whole.startswith(self.obey().raw)
        return self.write(whole.removeprefix(self.raw))

    def obey(self):
        """Takes forced tokens for as long as there are any."""
        while not self.turn.ending and (token := self.turn.mask().forced) is not None:
            self.take(token)
        return self

    def stop(self):
        self.take(self.words.main_eos)
        return self

    def may(self, text):
        return whole_mask(self.turn).allows(self.words.encode(text)[0])

    @property
    def may_stop(self):
        return whole_mask(self.turn).allows(self.words.main_eos)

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
