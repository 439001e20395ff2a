"""Deltas as the ensemble's output tensors."""

from collections import defaultdict
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from weir_protocol.deltas import Delta, Logprob, join
from weir_protocol.frames import StreamHeader
from weir_protocol.tensors import Tensors, json_tensor, strings


def json_items(items: list[Any]) -> msgspec.Raw:
    """In a list that is encoded, it stands for these items, which may not be none."""
    return msgspec.Raw(msgspec.json.encode(items)[1:-1])


class PlainTensors:
    """One request's outputs for clients without the SDK. Row i is choice i, as in Triton's vLLM backend."""

    def __init__(self, header: StreamHeader) -> None:
        self._options = header.request.options
        self._prompt_tokens = header.prompt_tokens
        self._cumulative = np.zeros(self._options.n)
        # By choice, what `take` has made of the logprobs that are not yet rendered.
        self._logprobs: defaultdict[int, list[msgspec.Raw]] = defaultdict(list)
        self._prompt_logprobs: defaultdict[int, list[msgspec.Raw]] = defaultdict(list)
        self._sums: defaultdict[int, float] = defaultdict(float)

    def take(self, delta: Delta) -> None:
        """Each delta, as it comes. To write all of a long reply's logprobs at its end would take seconds."""
        if delta.logprobs:
            self._logprobs[delta.index].append(json_items(list(map(_ranked, delta.logprobs))))
            self._sums[delta.index] += sum(entry.logprob or 0.0 for entry in delta.logprobs)
        if delta.prompt_logprobs:
            self._prompt_logprobs[delta.index].append(json_items(list(map(_ranked, delta.prompt_logprobs))))

    def render(self, deltas: list[Delta]) -> Tensors:
        choices = [[Delta(index=index)] for index in range(self._options.n)]
        for delta in deltas:
            choices[delta.index].append(delta)
        rows = [join(choice) for choice in choices]
        return {**self._always(rows), **self._on_request(rows), **json_tensor("delta", deltas)}

    def _always(self, rows: list[Delta]) -> Tensors:
        return {
            "text_output": _texts([row.content for row in rows]),
            "reasoning_output": _texts([row.reasoning for row in rows]),
            "tool_calls": _json([[call.as_openai() for call in row.calls] for row in rows]),
            "finish_reason": _texts([row.finish_reason for row in rows]),
            "stop_reason": _texts([row.stop_reason for row in rows]),
            "guard": _texts([row.guard for row in rows]),
            "interventions": _json([row.interventions for row in rows]),
            "usage": _json([row.usage for row in rows]),
            "index": np.arange(len(rows), dtype=np.uint32),
            "num_input_tokens": np.array([self._prompt_tokens], np.uint32),
        }

    def _on_request(self, rows: list[Delta]) -> Tensors:
        tensors: dict[str, NDArray[Any]] = {}
        if self._options.return_token_ids:
            tensors["num_output_tokens"] = np.array([len(row.token_ids) for row in rows], np.uint32)
            tensors["token_ids"] = np.array([token for row in rows for token in row.token_ids], np.int32)
        if self._options.logprobs is not None:
            self._cumulative += [self._sums.pop(row.index) if row.logprobs else 0.0 for row in rows]
            tensors["cumulative_logprob"] = self._cumulative.astype(np.float32)
            tensors["logprobs"] = _json([row.logprobs and self._logprobs.pop(row.index) for row in rows])
        if self._options.prompt_logprobs is not None:
            tensors["prompt_logprobs"] = _json(
                [row.prompt_logprobs and self._prompt_logprobs.pop(row.index) for row in rows]
            )
        return tensors


def _texts(values: list[str | None]) -> NDArray[np.object_]:
    return strings(*((value or "").encode() for value in values))


def _json(values: list[object]) -> NDArray[np.object_]:
    return strings(*map(msgspec.json.encode, values))


def _ranked(entry: Logprob) -> dict[int, object]:
    return entry.as_vllm(lambda token: token.data.decode(errors="replace"))
