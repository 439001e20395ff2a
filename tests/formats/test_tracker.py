import pytest

from tests.postprocess.replies import written
from weir_formats.dialects import DIALECTS
from weir_formats.parser_config import ParserConfig
from weir_formats.spans import Kind
from weir_formats.tracking.tracker import Tracker


def after(text, dialect="hermes", **parser_config):
    tracker = Tracker(ParserConfig(dialect, **parser_config))
    spans = [span for byte in text.encode() for span in tracker.feed(bytes([byte]))]
    return tracker, [span.kind for span in spans]


@pytest.mark.parametrize(
    ("text", "in_code", "in_fence"),
    [
        ("a `", True, False),
        ("a `b`", False, False),
        ("a `b\n", False, False),
        ("a ``b`c", True, False),
        ("a ``b`c``", False, False),
        ("about ~5 ~~~\n", False, False),
        ("```\n", True, True),
        ("~~~\n```\n", True, True),
        ("```\nx\n```", False, False),
        ("```\r\nx\r\n```\r\n", False, False),
        ("```x``` y", False, False),
        ("````\n```\n", True, True),
        ("```md\n```py\n", True, True),
        ("```py\n    ```\n", True, True),
        ("```\nx = '```'\n", True, True),
        ("1. ```sh\n   ls\n", True, True),
        ("1. ```sh\n   ls\n   ```\n", False, False),
        ("Like so: ```sh\nls\n", True, True),
        ("Type ``` to open one.\n", False, False),
        ("<think>```\nx</think>", False, False),
        ("<think>x</think>```\n", True, True),
    ],
)
def test_code_starts_and_ends_as_markdown_has_it(text, in_code, in_fence):
    tracker, _ = after(text)
    assert (tracker.in_code, tracker.in_fence) == (in_code, in_fence)


def test_a_call_may_touch_a_closing_fence():
    assert after("```\nx\n```<tool_call>")[0].in_block


def test_only_what_may_become_a_marker_is_pending():
    assert after("a <tool_")[0].pending == b"<tool_"
    assert after("a <tools")[0].pending == b""
    assert after("a `<tool_")[0].pending == b""
    assert after("<think>`</thi")[0].pending == b"</thi"


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_marks_its_block_and_its_call(dialect):
    marks = [Kind.BLOCK_OPEN, Kind.CALL_START, Kind.CALL_END, Kind.BLOCK_CLOSE]
    text = written(dialect, arguments={"text": "HERE <think>"})
    tracker, kinds = after(text, dialect)
    assert [kind for kind in kinds if kind in marks] == marks
    assert not tracker.in_block
    assert not tracker.thinking
    assert after(text.partition("HERE")[0], dialect)[0].in_call


@pytest.mark.parametrize(("dialect", "thinking"), [("glm47", False), ("hermes", True)])
def test_a_call_closes_thinking_only_where_the_dialect_says_so(dialect, thinking):
    assert after("<think>a<tool_call>", dialect)[0].thinking is thinking
