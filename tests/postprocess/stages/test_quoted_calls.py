"""A call that the model only shows is never run."""

import pytest

from harness.formats import FORMATS
from harness.writing import QUOTINGS
from tests.postprocess.replies import TOOLS, calls, reply, shown, stream, written
from weir_protocol.deltas import join

every_format = pytest.mark.parametrize("name", FORMATS)
ARGUMENTS = {"text": "echo `date` >log\n\nrm -r cache"}


def read(name, output, thinks=False):
    form = FORMATS[name]
    config = {"format": form, "starts_in_answer": bool(form.channels) and not thinks}
    return join(stream([output], parser_config=config, thinks=thinks, tools=TOOLS, level="safe"))


@every_format
def test_a_quoted_call_arrives_as_it_was_written(name):
    call = written(name, arguments=ARGUMENTS).strip()
    texts = [quoting.replace("%s", call) for quoting in QUOTINGS]
    for text in [
        *texts,
        "It says:\n> " + call.replace("\n", "\n> "),
        f"```\n{call}\n```",
        f"I stop at `{call}",
    ]:
        got = read(name, text)
        # A header's own words stand between the backtick and the call, so the backtick may be a stray one.
        if (name, text[:6]) != ("muse", "I stop"):
            assert (got.content, got.calls, got.interventions) == (text, [], [])


@every_format
@pytest.mark.parametrize("quoting", ["Not `%s` yet.", 'Not "this: %s" yet.'])
def test_a_quoted_call_does_not_end_thinking(name, quoting):
    form, thought = FORMATS[name], quoting % written(name, arguments=ARGUMENTS).strip()
    got = read(name, f"{thought}{form.reasoning[1]}{form.after_thinking}Use `ls`.", thinks=True)
    assert (got.reasoning, got.content, got.calls) == (thought, "Use `ls`.", [])


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "dsml", "kimi", "gemma", "deepseek"])
@pytest.mark.parametrize("quoting", ["See `%s` here.", 'See "%s" here.', "```\n%s\n```"])
def test_a_quoted_call_with_no_opener_is_text_too(name, quoting):
    text = quoting % written(name, arguments=ARGUMENTS).removeprefix(FORMATS[name].calls.blocks[0][0]).strip()
    assert (read(name, text).content, read(name, text).calls) == (text, [])


@pytest.mark.parametrize(
    "before",
    [
        'He said "go.\n\n',
        "A lone ` here.\n",
        "It starts `<tool_call>\n<function=note>\n<parameter=text>` so.\n",
    ],
)
def test_a_call_after_a_quotation_that_never_closes_is_made_and_reported(before):
    got = reply(before + written("qwen3_xml") + "\nIt's done.", "qwen3_xml", tools=TOOLS)
    assert (calls(got), [each.detail for each in got.interventions]) == ([("note", {})], ["in_open_quote"])


def test_a_call_that_is_cut_off_in_an_open_quotation_is_text():
    text = f'He said "run {written("hermes")}'
    assert reply(text, tools=TOOLS, end="max_tokens").content == text


@pytest.mark.parametrize(
    "before",
    [
        'He said "one.\n\nTwo."',
        f"Not `{written('hermes')}` but:\n",
        "```\nit's \"\n```\n",
        "> A quote.\n",
        "File » Save.\n",
    ],
)
def test_a_call_after_a_closed_quotation_streams(before):
    assert shown([before, '<tool_call>{"name": "note", '], tools=TOOLS)[-1].endswith("note")
