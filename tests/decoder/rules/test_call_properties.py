"""What must hold for any call in any format, however the model slips."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest

from tests.decoder.prompt.models import SMOL2
from tests.decoder.rules.test_call_checks import PARAMETERS as SIMPLE
from tests.decoder.rules.wishes import Later, Wish, granted, mutated
from tests.formats.families import FAMILIES
from tests.formats.models import ASK, Model, calls, family, tool
from weir_decoder.grammar.compiler import GrammarCompiler
from weir_decoder.rules import call_checks
from weir_offline.pipeline import generate
from weir_protocol.options import read_options
from weir_protocol.request import Request

TEXT = {"type": "string"}
PLACE = {"type": "object", "properties": {"x": {"type": "integer"}, "tag": TEXT}, "required": ["x"]}
MORE = {"n": {"type": "integer", "minimum": 1}, "places": {"type": "array", "items": PLACE}}
PARAMETERS = SIMPLE | {"properties": SIMPLE["properties"] | MORE}
CLOSED = PARAMETERS | {"additionalProperties": False}
ANSWER = {"type": "json_schema", "json_schema": {"schema": PLACE}}
TEXTS = ["b", "Café au lait", "The river rose over the old stone weir and ran on towards the mill pond below"]
AWKWARD = ["", "4", "Say {it} [twice], (or) <b>not</b>: " * 9, "a\n\tb 😀", "It's `x", "Use <think> tags."]
FAULTS = [{"mode": "append"}, {"n": 0}, {"size": 2}, {"places": [{"tag": "up"}]}, {"path": None}]


@cache
def model_of(name, base):
    return family(name) if base else Model(FAMILIES[name].template)


def arguments_of(chance, faulty=False, texts=TEXTS):
    members = {"path": "a.txt", "text": chance.choice(texts)}
    optional = {"mode": "add", "n": 12, "places": [{"tag": "up", "x": 3}, {"x": -4}]}
    members |= {key: value for key, value in optional.items() if chance.random() < 0.4}
    members |= chance.choice(FAULTS) if faulty else {}
    return {
        key: members[key] for key in chance.sample(list(members), len(members)) if members[key] is not None
    }


def case(name, model, chance, texts=TEXTS):
    """A request's options, the calls that it should get, and a function that writes a turn."""
    strict = chance.random() < 0.5
    tools = [{"function": {"name": n, "parameters": PARAMETERS, "strict": strict}} for n in ("write", "wait")]
    options = {"tools": tools, "max_tokens": 900 if model.vocabulary.size < 1000 else 400}
    options |= chance.choice(
        [{}, {}, {"tool_choice": "required"}, {"tool_choice": tools[0]}, {"response_format": ANSWER}]
    )
    options |= chance.choice([{}, {"logprobs": 1}]) | chance.choice([{}, {}, {"guards": "eager"}])
    many = FAMILIES[name].parallel and options.get("tool_choice") != tools[0] and chance.random() < 0.3
    thought = chance.choice(["", "Let me see."]) if FAMILIES[name].reasoning[1] else ""
    good = [(tool, arguments_of(chance, texts=texts)) for tool in ("write", "wait")[: 1 + many]]
    return options, good, lambda made: model.turn("", thought, *made)


def check_good(name, base, seed):
    model, chance = model_of(name, base), random.Random(f"{name} {seed}")
    options, good, write = case(name, model, chance, TEXTS + AWKWARD)
    del options["max_tokens"]
    wish = Wish(model.parser, model.parser.tokens_of(text := write(good)), text)
    result = granted(model.parser.decoder, wish, options, Later())
    assert calls(result.reply) == good, text
    assert {each.name for each in result.reply.interventions} <= {"call_mended"}, text


def check_slip(name, base, seed):
    model, chance = model_of(name, base), random.Random(f"{name} {seed}")
    options, good, write = case(name, model, chance)
    if (kind := chance.random()) < 0.2:
        wanted = model.parser.tokens_of(write([*good[:-1], (good[-1][0], arguments_of(chance, True))]))
    elif kind < 0.25:
        wanted = model.parser.tokens_of(write([*good[:-1], ("write_file", good[-1][1])]))
    else:
        wanted = mutated(model.parser, write(good), chance)
    if chance.random() < 0.1:
        options["max_tokens"] = chance.randint(1, len(wanted) + 2)
    wish = Wish(model.parser, wanted, write(good))
    result = granted(model.parser.decoder, wish, options)
    reply, overruled = result.reply, result.noted("overruled")
    story = (
        f"\nwanted {wish.spelled(wanted)!r}\n   got {wish.spelled(result.tokens)!r}\n{reply.interventions}"
    )
    story += f" {reply.finish_reason} {[call.arguments for call in reply.calls]} {reply.content!r}"
    story += f" strict={options['tools'][0]['function']['strict']} {list(options)[2:]}"

    told = overruled or result.noted("json_closed")
    assert told or result.tokens == wanted[: len(result.tokens)], "silently changed" + story
    enforced = options["tools"][0]["function"]["strict"] or "tool_choice" in options
    usable = [is_usable(call) for call in reply.calls]
    if reply.finish_reason != "length" and not reply.guard:
        assert all(usable) or result.noted("call_invalid"), "not reported" + story
        assert not enforced or (all(usable) and not result.noted("call_invalid")), "not enforced" + story
        assert reply.calls or "tool_choice" not in options, "no call" + story
        if "response_format" in options and not reply.calls:
            assert jsonschema.Draft202012Validator(PLACE).is_valid(loaded(reply.content)), "no answer" + story
    assert len(result.outcomes) == len(reply.calls), "not counted" + story
    if overruled:
        assert not reads_well(model, wanted, options), "a good call was overruled" + story
        later = granted(model.parser.decoder, wish, options, Later())
        assert (later.tokens, later.reply.interventions) == (result.tokens, reply.interventions), story


def reads_well(model, tokens, options):
    """Whether postprocess alone makes nothing but valid calls of this output."""
    text = b"".join(model.vocabulary.texts[token] for token in tokens[:-1]).decode(errors="replace")
    request = Request(
        messages=ASK, options=read_options({"tools": options["tools"], "replay": {"text": text}})
    )
    reply = generate(model.parser.decoder, [request])[0].reply
    clean = not reply.content and {each.name for each in reply.interventions} <= {"call_mended"}
    return clean and reply.finish_reason == "tool_calls" and len(tokens) < options["max_tokens"] // 2


def loaded(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


def is_usable(call):
    schema = jsonschema.Draft202012Validator(CLOSED)
    return call.name in ("write", "wait") and schema.is_valid(loaded(call.arguments))


# Loading a real vocabulary takes a while, so each style of arguments gets one, and every family gets bytes.
MODELS = [(name, "") for name in FAMILIES] + [(name, SMOL2) for name in ("hermes", "seed", "lfm")]


@pytest.mark.parametrize(("name", "base"), MODELS)
def test_a_good_call_is_left_alone_and_compiles_nothing(name, base, monkeypatch):
    compile_it = GrammarCompiler.compile

    def only_answers(self, spec, *rest):
        assert spec.answer, "a grammar of calls was compiled"
        return compile_it(self, spec, *rest)

    monkeypatch.setattr(GrammarCompiler, "compile", only_answers)
    for seed in range(4):
        check_good(name, base, seed)


@pytest.mark.parametrize(("name", "base"), MODELS)
def test_a_slip_is_put_right_or_reported(name, base):
    for seed in range(6):
        check_slip(name, base, seed)


@pytest.mark.parametrize("name", ["hermes", "harmony", "gemma", "command", "kimi_compound", "llama_json"])
@pytest.mark.parametrize("answer", ['{"tag": "é", "x": 3}', "It is 3."])
def test_a_json_answer_that_is_cut_short_anywhere_is_closed(name, answer):
    model = model_of(name, "")
    thought = "Is `x` 3?\n```\nx\n```" if FAMILIES[name].reasoning[1] else ""
    wanted = model.parser.tokens_of(model.turn(answer, thought))
    wish = Wish(model.parser, wanted, model.turn('{"x": 3}', thought))
    for draws in range(len(wanted)):
        reply = granted(model.parser.decoder, wish, {"response_format": ANSWER}, Later(), draws).reply
        assert jsonschema.Draft202012Validator(PLACE).is_valid(loaded(reply.content)), (draws, reply)


@pytest.mark.parametrize(
    ("name", "seed"),
    [("mistral_args", 6), ("mistral_args", 14), ("lfm", 27), ("minimax_elements", 99), ("harmony", 91)],
    ids=["second call", "second call's schema", "quote in a string", "tag in a string", "ends in a header"],
)
def test_rare_slips(name, seed):
    check_slip(name, "", seed)


@pytest.mark.parametrize("name", ["hermes", "seed"])
def test_a_long_call_is_read_again_only_so_often(name, monkeypatch):
    read, look = [], call_checks.in_open_string
    monkeypatch.setattr(call_checks, "in_open_string", lambda text: read.append(len(text)) or look(text))
    monkeypatch.setattr(call_checks, "_BYTES_A_TOKEN", 16)
    model, tools = model_of(name, ""), [{"function": {"name": "write", "parameters": PARAMETERS}}]
    arguments = {"path": "a", "text": " ".join(map(str, range(1200)))}
    tokens = model.parser.tokens_of(model.turn("", "", ("write", arguments)))
    reply, _ = model.generate(lambda turn: tokens[len(turn.tokens)], tools=tools, guards=False)
    assert calls(reply) == [("write", arguments)]
    assert 0 < sum(read) < 20 * len(tokens)


class Babbler(Wish):
    """Any token that its mask allows but an EOS, as random weights would draw them."""

    def __init__(self, parser, seed):
        super().__init__(parser, [], "")
        self._chance = np.random.default_rng(seed)

    def draw(self, tokens, mask):
        allowed = mask.table(self.vocabulary.size)
        allowed[list(self.vocabulary.eos)] &= mask.forced is not None
        return int(self._chance.choice(np.flatnonzero(allowed)))


def check_babble(name, base, seed):
    model, size = model_of(name, base), {"enum": ["small", "large"]}
    tools = [tool(each, True, size=size, on={"type": "boolean"}) for each in ("note", "note_all")]
    options = {"tools": tools, "tool_choice": "required", "max_tokens": 1200, "reasoning_effort": "none"}
    wish = Babbler(model.parser, seed)
    result = granted(model.parser.decoder, wish, options, Later())
    story = wish.spelled(result.tokens), result.reply.finish_reason, result.noted("call_invalid")
    assert result.reply.finish_reason == "tool_calls", story
    assert {tuple(sorted(arguments)) for _, arguments in calls(result.reply)} == {("on", "size")}, story
    assert not result.noted("call_invalid"), story


@pytest.mark.parametrize(("name", "base"), MODELS)
def test_a_model_that_babbles_still_makes_a_required_call_that_fits(name, base):
    check_babble(name, base, 0)
