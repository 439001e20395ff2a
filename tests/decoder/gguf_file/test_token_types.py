"""A GGUF vocabulary gets back the control tokens and stop tokens that its checkpoint had."""

import pytest

from weir_decoder.gguf_file.token_types import added_tokens, stop_tokens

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
