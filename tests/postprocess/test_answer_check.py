"""A grammar reads `oneOf` as `anyOf`, so the finished answer is checked."""

import pytest

from harness.schemas import WHOLE, record
from tests.decoder.grammar.walks import answering
from tests.formats.models import family

EITHER = {"oneOf": [WHOLE, {"type": "number", "minimum": 2}]}


@pytest.mark.parametrize(
    ("schema", "answer", "reported"),
    [
        (EITHER, "1", False),
        (EITHER, "2.5", False),
        (EITHER, "3", True),
        (record(a={"anyOf": [EITHER, {"type": "null"}]}), '{"a": 3}', True),
        ({"anyOf": [EITHER, WHOLE]}, "3", False),
        ({"oneOf": [{"const": 1}, {"const": 1}]}, "1", True),
        ({"anyOf": EITHER["oneOf"]}, "3", False),
    ],
)
def test_an_answer_that_matches_two_alternatives_is_reported(schema, answer, reported):
    model = family("hermes")
    reply = model.read(model.turn(answer), **answering(schema))
    noted = [(each.name, each.detail) for each in reply.interventions]
    assert (reply.content, noted) == (answer, [("schema_relaxed", "oneOf")] * reported)
