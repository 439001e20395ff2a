"""A check agrees with a library's, and costs no more than the output has paid for."""

import json
from random import Random

import jsonschema_rs
import pytest

from harness.schemas import HONEST, HOSTILE, TEXT, WHOLE, record, size_of, sized, small_schema, small_value
from harness.work import calls_made
from weir_formats.schema import validation
from weir_formats.schema.matching import cost_of
from weir_formats.schema.validation import Allowance, validator_for
from weir_protocol.options import read_options


def checked(schema, arguments, allowance=None):
    text = json.dumps(arguments)
    return validator_for(schema, allowance=allowance).check_arguments(json.loads(text), len(text))


def test_a_value_fits_just_where_the_library_says_so():
    random, verdicts = Random(7), []
    for _ in range(500):
        schema = small_schema(random)
        own, library = (
            validator_for(schema),
            jsonschema_rs.Draft202012Validator(schema, validate_formats=True),
        )
        for value in ({"v": small_value(random)} for _ in range(8)):
            found = own.check_value(value, 20)
            assert (not found.fault, found.unchecked) == (library.is_valid(value), False), (schema, value)
            verdicts.append(found.fault)
    assert len(set(verdicts)) > 25


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_schema_takes_a_few_calls_for_each_step_that_it_pays(name):
    schema, arguments = sized(HOSTILE[name], 16 << 10)
    validator = validator_for(schema, allowance=(allowance := Allowance()))
    assert validator.shape.types
    allowance.left = 20_000
    assert calls_made(lambda: validator.check_arguments(arguments, 0)) < 3 * allowance.spent + 5000
    assert allowance.spent <= 20_000 + validation.STEPS_A_CHECK


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_schema_of_the_largest_size_is_checked_to_the_end_from_what_the_call_earns(name):
    schema, arguments = sized(HONEST[name], 256 << 10)
    assert checked(schema, arguments, allowance := Allowance()) == (None, False, False)
    assert allowance.spent < 8 * size_of(arguments) + 1000
    assert checked(schema, arguments | {next(iter(arguments)): 0.5}).fault


@pytest.mark.parametrize(
    "name",
    [
        "wide anyOf",
        "unique items",
        "many patterns",
        "cycle of references",
        "pattern of many states",
        "pattern with a hidden count",
    ],
)
def test_a_check_that_would_take_long_is_given_up_and_says_so(name):
    assert checked(*sized(HOSTILE[name], 32 << 10)) == (None, True, False)


def test_a_pattern_that_is_skipped_hides_no_other_fault_and_makes_up_none():
    dear, text = {"pattern": "[ab]*a[ab]{5000}c"}, "a" * 20_000
    assert checked(record(a=dear, n=WHOLE), {"a": text, "n": ""}).fault == "type"
    assert checked(record(a={"not": dear}), {"a": text}) == (None, True, False)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^.{1,5000}$", "é" * 5000, "é" * 5001),
        (r"^(?!\s*$).+", " a" * 2000, " " * 20),
        (r"^((?!no).)*$", "a" * 100, "a" * 100 + "no"),
        (r"^[a-z-]+(?<!-)$", "a-b", "a-"),
        (r"^(\w)\1$", "aa", "ab"),
        (r"\bferry\b", "a " * 2000 + "ferry", "ferryman"),
        (r"^\p{L}[\p{L} '-]*$", "Zoë d'Arc", "R2"),
        (r"^[^]{2,3}$", "a\n", "a"),
        (r"(?i)^[a-f]+$", "aF", "g"),
    ],
    ids=range(9),
)
def test_patterns_as_people_write_them_are_checked(pattern, good, bad):
    schema = record(a=TEXT | {"pattern": pattern})
    assert [checked(schema, {"a": text})[:2] for text in (good, bad)] == [(None, False), ("pattern", False)]


@pytest.mark.parametrize(
    "pattern", ["(a{30}b){40}", "(a{30}[[a])(]){40}", "(?:a{ 30 }){40}", "((a|b){30,}){1,40}"]
)
def test_counts_within_counts_multiply_however_they_are_written(pattern):
    assert cost_of(pattern).states >= 1200


def test_a_large_map_is_checked_to_its_end():
    schema = {"additionalProperties": {"type": "object", "properties": {"a": WHOLE}}}
    arguments = {f"k{n}": {"a": 1} for n in range(21_000)}
    assert checked(schema, {"k": {"b": 1}} | arguments).fault == "additionalProperties"
    assert checked(schema, arguments | {"k": {"a": ""}}).fault == "type"


def test_many_choices_together_get_little_more_than_one():
    schema, arguments = sized(HOSTILE["wide anyOf"], 8 << 10)
    options = read_options({"n": 128, "tools": [{"function": {"name": "f", "parameters": schema}}]})
    tools = options.declared_tools(options.prepared_schemas())
    assert all(tools.check("f", json.dumps(arguments)).unchecked for _ in range(options.n))
    assert tools.allowance.spent <= validation.FREE_STEPS + validation.MOST_STEPS
