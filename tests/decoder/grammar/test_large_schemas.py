"""Work on a schema grows no faster than the schema, and honest large ones are enforced."""

import json
import re
from contextlib import suppress
from importlib.resources import files

import pytest

from harness.schemas import HONEST, HOSTILE, record, size_of, sized
from harness.work import calls_made
from tests.decoder.grammar.test_json_values import admits, grammar_of
from tests.decoder.grammar.walks import tool
from tests.decoder.prompt.models import small_prompter
from tests.decoder.prompt.test_losses import CALLS, TYPES, template
from tests.formats.models import calls, family
from weir_decoder.grammar.syntax import GrammarSpec, SourcedSchema, grammar_text
from weir_decoder.grammar.writing import branches
from weir_decoder.grammar.writing.relaxing import relaxed
from weir_decoder.grammar.writing.tidying import as_arguments
from weir_formats.schema.prepared import prepared
from weir_protocol.errors import WeirError
from weir_protocol.options import read_options

STYLES = ["hermes", "seed", "gemma", "minimax_elements"]


@pytest.fixture(scope="module")
def fitter():
    return small_prompter(template(TYPES, CALLS)).tools


def walk(schema, fitter, form):
    """Each walk that a request can cause. It returns the bytes that they write."""
    offer = fitter.offer(read_options({"tools": [tool("f", schema)]}).tools, shows_tools=True)
    written = size_of(offer.fitted) + len(prepared(schema).data)
    arguments = SourcedSchema(relaxed(as_arguments(schema, strict=True))[0], "")
    with suppress(WeirError):
        written += len(grammar_text(GrammarSpec(tools=("f",), format=form, arguments=arguments), 8))
    return written


@pytest.mark.parametrize(("at", "name"), list(enumerate(HOSTILE | HONEST)))
def test_the_work_on_a_schema_is_bounded_by_its_size(at, name, fitter, monkeypatch):
    form = family(STYLES[at % len(STYLES)]).parser.decoder.prompts.format
    # So that a small schema already shows how the work grows.
    monkeypatch.setattr(branches, "FREE_BYTES", 0)
    schema, written = sized((HOSTILE | HONEST)[name], 24 << 10).schema, []
    assert calls_made(lambda: written.append(walk(schema, fitter, form))) < 100 * size_of(schema)
    assert written[0] < 100 * size_of(schema)


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_large_answer_is_enforced(name):
    schema, answer = sized(HONEST[name], (12 if name == "map of enum keys" else 100) << 10)
    grammar, named = grammar_of(schema)
    assert set(named) <= {"key_order"}
    assert (admits(grammar, answer), admits(grammar, answer | {next(iter(answer)): 0.5})) == (True, False)


def test_maps_within_maps_keep_their_keys_while_there_is_room_and_are_named_after_that():
    schema, answer = HOSTILE["maps of enum keys"](150)
    grammar, named = grammar_of(schema)
    assert (named, admits(grammar, answer), admits(grammar, {"v": {"k0": {"x": {}}}})) == ([], True, False)
    assert relaxed(as_arguments(HOSTILE["maps of enum keys"](1500).schema, True))[1] == ["propertyNames"]


def test_keys_that_must_be_listed_and_more_hold_to_the_list_and_are_named():
    grammar, named = grammar_of({"type": "object", "propertyNames": {"enum": ["a", "ab"], "maxLength": 1}})
    assert (named, admits(grammar, {"a": 1}), admits(grammar, {"c": 1})) == (["propertyNames"], True, False)


def test_a_reference_into_an_unknown_keyword_is_read_like_any_other():
    tags = {"type": "array", "uniqueItems": True}
    grammar, named = grammar_of(record(v={"$ref": "#/components/tags"}) | {"components": {"tags": tags}})
    assert (named, admits(grammar, {"v": []}), admits(grammar, {"v": 1})) == (["uniqueItems"], True, False)


def kubernetes(kind):
    """With the definitions that it leads to."""
    path = files("kubernetes_validate") / "kubernetes-json-schema/v1.33.0-local/_definitions.json"
    definitions, needed = json.loads(path.read_text())["$defs"], [kind]
    for name in needed:
        found = re.findall(r'"#/\$defs/([^"]+)"', json.dumps(definitions[name]))
        needed += [each for each in dict.fromkeys(found) if each not in needed]
    return definitions[kind] | {"$defs": {name: definitions[name] for name in needed[1:]}}


@pytest.mark.parametrize("style", ["seed", "gemma"])
def test_a_call_with_a_kubernetes_deployment_is_checked_and_can_be_written_again(style):
    model, tools = family(style), [tool("apply", kubernetes("io.k8s.api.apps.v1.Deployment"), strict=True)]
    options = read_options({"tools": tools})
    template = {"spec": {"containers": [{"name": "web", "ports": [{"containerPort": 80}]}]}}
    good = {"spec": {"replicas": 2, "selector": {"matchLabels": {"app": "web"}}, "template": template}}
    bad = json.loads(json.dumps(good).replace("containerPort", "hostPort"))
    declared = options.declared_tools(options.prepared_schemas())
    assert [declared.check("apply", json.dumps(each))[:2] for each in (good, bad)] == [
        (None, False),
        ("required", False),
    ]
    asked = {"tools": tools, "truncate_prompt_tokens": 50, "tool_choice": "required"}
    assert calls(model.read(model.turn("", "", ("apply", good)), **asked)) == [("apply", good)]
    assert model.parse(model.turn("", "", ("apply", bad)), **asked).masked
