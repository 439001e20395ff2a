"""Tokenizers with a family's template, and requests through them with no weights."""

import json
import tempfile
from functools import cache
from pathlib import Path

from harness.round_trip import QUESTION, save_tokenizer, turn_of
from tests.decoder.prompt.models import SMOL2
from tests.formats.families import FAMILIES
from weir_decoder.backends.scripted import ScriptedBackend
from weir_formats.arguments.syntax import ToolCall
from weir_offline.parsing import OutputParser
from weir_offline.pipeline import Pipeline
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

ASK = [{"role": "user", "content": QUESTION}]
_FOLDERS = tempfile.TemporaryDirectory()


@cache
def folder_for(template, base=""):
    folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
    save_tokenizer(folder, template, base)
    return folder


class Model:
    def __init__(self, template, base="", **settings):
        self.folder = folder_for(template, base)
        self.parser = OutputParser(read_settings({"model": str(self.folder), **settings}))
        self.prompts = self.parser.decoder.prompts
        self.format, self.vocabulary = self.prompts.format, self.prompts.vocabulary

    def prompt(self, messages=ASK, **options):
        return self.prompts.build(Request(messages=messages, options=read_options(options)))

    def turn(self, text="", reasoning="", *calls):
        return turn_of(self.prompts, text, reasoning, [ToolCall("", *call) for call in calls])

    def parse(self, output, messages=ASK, **options):
        return self.parser.parse(Request(messages=messages, options=read_options(options)), output)

    def read(self, output, messages=ASK, **options):
        """The reply to an output that no rule objects to."""
        _, reply, masked = self.parse(output, messages, **options)
        assert not masked, output
        return reply

    def generate(self, choose, **options):
        """`choose` is given the turn, and returns a token that its mask allows."""
        pipeline = Pipeline(backend := ScriptedBackend())
        [choice] = pipeline.add(
            *self.parser.decoder.prepare(Request(messages=ASK, options=read_options(options)), "")
        )
        turn = choice.generation.turn
        while not choice.processor.finished:
            # A rule's own tokens are not the model's, unlike the only one that a grammar leaves.
            backend.scripts[choice.generation].write(turn._forced[:1] or [choose(turn)])
            pipeline.step()
        return choice.reply, b"".join(map(self.vocabulary.spelling, turn.tokens)).decode(errors="replace")


@cache
def family(name):
    """On a real vocabulary, whose tokens run across the markers' edges."""
    return Model(FAMILIES[name].template, SMOL2)


def tool(name="note", strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def calls(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.calls]
