"""Which tokens of a GGUF vocabulary are control tokens, and which of those end a generation.

The file says neither in full. It has room for three stop tokens, and llama.cpp's converter calls some control
tokens user-defined, so that its server prints them. llama.cpp makes up for both by the tokens' spellings.
"""

import re
from typing import Any

# llama.cpp's token types.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
# As in `<|im_end|>`, `<|tool_response>`, `<turn|>` and `<｜User｜>`.
_LIKE_CONTROL = re.compile(r"<[|｜]\S+>|<\S+[|｜]>|<(start|end)_of_turn>")
# If it is a control token, each ends a generation in every model that has it. The format adds its own.
_STOPS = frozenset({
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
})  # fmt: skip


def added_tokens(metadata: dict[str, Any]) -> dict[str, bool]:
    """The tokens that are never split or merged, each with whether it is a control token."""
    template = metadata.get("tokenizer.chat_template", "")
    tokens, types = (metadata.get(f"tokenizer.ggml.{name}", ()) for name in ("tokens", "token_type"))
    added = {}
    for token, kind in zip(tokens, types, strict=False):
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            added[token] = kind != _USER_DEFINED or bool(_LIKE_CONTROL.fullmatch(token))
        # Older converters left a fine-tune's new tokens, or Gemma's for turns, as normal ones.
        elif kind == _NORMAL and _LIKE_CONTROL.fullmatch(token) and token in template:
            added[token] = True
    return added


def stop_tokens(metadata: dict[str, Any]) -> list[int]:
    stated = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    stops = {token for token, control in added_tokens(metadata).items() if control and token in _STOPS}
    spelled = [
        index for index, token in enumerate(metadata.get("tokenizer.ggml.tokens", ())) if token in stops
    ]
    return [token for token in dict.fromkeys(stated + spelled) if token is not None]
