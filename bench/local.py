"""Contenders without a server: Weir's bare engine, and transformers' `generate`."""

import time
import uuid
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.workload import Messages, Round, StreamTiming
from weir_decoder.decoder import Decoder
from weir_protocol.errors import WeirError
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings


class BareEngine:
    """The decoder with its token rules, and no Triton, postprocess or shim."""

    def __init__(self, model: str, settings: Mapping[str, object]) -> None:
        self.decoder = Decoder(read_settings({"model": model, **settings}))

    def __call__(self, conversations: list[Messages], tokens: int) -> Round:
        options, backend = Options(max_tokens=tokens, min_tokens=tokens, temperature=0), self.decoder.backend
        started = time.perf_counter()
        streams = {uuid.uuid4().hex: StreamTiming() for _ in conversations}
        for name, messages in zip(streams, conversations, strict=True):
            backend.add(self.decoder.prepare(Request(messages=messages, options=options), name)[1])
        while backend.has_work():
            for choice, chunk in backend.step():
                if isinstance(chunk, WeirError):
                    raise chunk
                streams[choice.stream].tokens += len(chunk.ids)
                streams[choice.stream].chunks.append(time.perf_counter() - started)
        return Round(time.perf_counter() - started, list(streams.values()))


class Generate:
    """One padded batch. On a CPU it is float32, the fastest there without bf16 instructions."""

    def __init__(self, model: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
        self._model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def __call__(self, conversations: list[Messages], tokens: int) -> Round:
        clock = _Clock()
        inputs: Any = self._tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        self._model.generate(
            **inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, streamer=clock
        )
        # The streamer's first call carries the prompt, not a generated token.
        return Round(
            clock.times[-1], [StreamTiming(clock.times[1:], len(clock.times) - 1) for _ in conversations]
        )


class _Clock:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter() - self._started)

    def end(self) -> None:
        pass
