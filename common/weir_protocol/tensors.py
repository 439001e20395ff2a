"""The tensors of the three Triton models."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The names that the three models are shipped with. An operator may give them others.
CHAT, DECODER, POSTPROCESS = "chat", "decoder", "postprocess"

# Triton's type names, by tensor.
CHAT_INPUTS = {
    "text_input": "STRING",
    "messages": "STRING",
    "input_ids": "INT32",
    "sampling_parameters": "STRING",
    "stream": "BOOL",
    # The rest are those of Triton's vLLM backend.
    "exclude_input_in_output": "BOOL",
    "return_finish_reason": "BOOL",
    "return_logprobs": "BOOL",
    "return_cumulative_logprob": "BOOL",
    "return_num_input_tokens": "BOOL",
    "return_num_output_tokens": "BOOL",
}
CHAT_OUTPUTS = {
    "text_output": "STRING",
    "reasoning_output": "STRING",
    "tool_calls": "STRING",
    "finish_reason": "STRING",
    "stop_reason": "STRING",
    "guard": "STRING",
    "interventions": "STRING",
    "index": "UINT32",
    "usage": "STRING",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
    "token_ids": "INT32",
    "logprobs": "STRING",
    "prompt_logprobs": "STRING",
    "cumulative_logprob": "FP32",
    "delta": "STRING",
}
DECODER_INPUTS = {**CHAT_INPUTS, "query": "STRING", "control": "STRING"}
DECODER_OUTPUTS = {"frame": "STRING", "answer": "STRING"}

# A request parameter. An ensemble does not tell its steps which outputs the client asked for.
DELTA_ONLY = "delta_only"

Tensors = Mapping[str, NDArray[Any]]


def strings(*values: bytes) -> NDArray[np.object_]:
    """A string tensor. `np.bytes_` would lose trailing zeros."""
    return np.array(values, dtype=np.object_)
