"""A GGUF vocabulary gets back the control tokens and stop tokens that its checkpoint had."""

import pytest

from tests.engine.model.checkpoints.rewriting import rewrite
from tests.engine.model.checkpoints.writers.reference import FIXTURES
from tests.formats.families import FAMILIES
from weir_engine.files.gguf_token_types import added_tokens, stop_tokens
from weir_offline.loading import offline_decoder
from weir_offline.pipeline import generate
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4


@pytest.mark.parametrize(
    ("token", "kind", "control", "stops"),
    [
        ("<|tool_response>", USER_DEFINED, True, True),
        ("<turn|>", CONTROL, True, True),
        ("<|endoftext|>", CONTROL, True, True),
        ("<|im_end|>", NORMAL, True, True),
        ("<|channel|>", USER_DEFINED, True, False),
        # Harmony ends each message of a turn with it.
        ("<|end|>", CONTROL, True, False),
        ("<think>", USER_DEFINED, False, False),
        # In Gemma and Qwen it is HTML.
        ("</s>", USER_DEFINED, False, False),
        ("</s>", NORMAL, None, False),
        ("<|>|>", NORMAL, None, False),
    ],
)
def test_a_tokens_role(token, kind, control, stops):
    fields = {"tokens": ["[END]", token], "token_type": [CONTROL, kind], "eos_token_id": 0}
    metadata = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    metadata["tokenizer.chat_template"] = "{{ messages[0].content }}<|im_end|>"
    assert (added_tokens(metadata).get(token), stop_tokens(metadata)) == (control, [0, 1][: 1 + stops])


def test_a_gemma_4_file_stops_after_a_call(tmp_path):
    visible = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>']
    types = dict.fromkeys(["<eos>", "<|turn>", "<turn|>"], CONTROL) | dict.fromkeys(visible, USER_DEFINED)
    types |= dict.fromkeys(["▁", "▁▁", "\n", *map(chr, range(33, 127))], NORMAL)
    vocabulary = {"model": "gemma4", "tokens": [*types], "token_type": [*types.values()], "merges": ["▁ ▁"]}
    fields = {f"tokenizer.ggml.{name}": value for name, value in (vocabulary | {"eos_token_id": 0}).items()}
    fields["tokenizer.chat_template"] = FAMILIES["gemma"].template
    path = rewrite(FIXTURES / "gemma4.gguf", tmp_path / "model.gguf", fields=fields)
    output = '<|tool_call>call:get_tide{port:<|"|>Oban<|"|>}<tool_call|><|tool_response>It is at six.<turn|>'
    tool = {"name": "get_tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
    options = read_options({"tools": [{"type": "function", "function": tool}], "replay": {"text": output}})
    request = Request(messages=[{"role": "user", "content": "When?"}], options=options)
    [choice] = generate(offline_decoder(read_settings({"model": str(path), "allow_replay": True})), [request])
    assert (choice.reply.content, choice.reply.finish_reason) == ("", "tool_calls")
