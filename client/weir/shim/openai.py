"""What OpenAI's APIs share: errors, logprobs, and the envelope around a list of choices."""

import time
from abc import ABC, abstractmethod
from typing import ClassVar

from msgspec import Struct

from weir.shim.api import ApiRequest, Json, NotFound, data, status_of
from weir_protocol.deltas import Delta, Logprob, Usage, join
from weir_protocol.errors import WeirError, checked
from weir_protocol.options import Options

# vLLM's own fields for structured output and beam search. Ignoring one would silently change the answer.
VLLM_REFUSED = {
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
        "use response_format",
    ),
    "use_beam_search": "there is no beam search",
}
_ERROR_TYPES = {429: "rate_limit_error"}
# What OpenAI writes for a probability of zero, since JSON has no infinity.
_IMPOSSIBLE = -9999.0


class StreamOptions(Struct):
    include_usage: bool | None = None


def error_body(error: WeirError) -> Json:
    status, code = status_of(error), str(error.code)
    if isinstance(error, NotFound) and error.param == "model":
        code = "model_not_found"
    return {
        "error": {
            "message": str(error),
            "type": "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error"),
            "param": error.param,
            "code": "invalid_api_key" if status == 401 else code,
        }
    }


def spelling(entry: Logprob) -> str:
    """A token's text. One that is not whole UTF-8 is spelled in bytes, so that no two look alike."""
    try:
        return entry.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.data)


def token_logprobs(entries: list[Logprob]) -> list[Json]:
    return [_token(entry) | {"top_logprobs": [_token(other) for other in entry.top]} for entry in entries]


def _token(entry: Logprob) -> Json:
    logprob = _IMPOSSIBLE if entry.logprob is None else entry.logprob
    return {"token": spelling(entry), "logprob": logprob, "bytes": list(entry.data)}


def ending(delta: Delta) -> Json:
    return {
        "finish_reason": delta.finish_reason,
        "stop_reason": delta.stop_reason,
        "guard": delta.guard,
        "interventions": delta.interventions,
    }


class ChoicesEncoder(ABC):
    """The base encoder for chat and completions, which differ only in how they write a choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: ApiRequest, options: Options) -> None:
        self.options = options
        wanted = checked(request.body.get("stream_options", {}), StreamOptions, "stream_options")
        self._include_usage = wanted.include_usage
        self._usages: dict[int, Usage] = {}
        self._envelope: Json = {
            "id": self.id_prefix + request.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": request.model,
        }
        if self._include_usage:
            self._envelope["usage"] = None

    @abstractmethod
    def chunk_choices(self, delta: Delta) -> list[Json]:
        """The delta as streamed choices, each for a chunk of its own."""

    @abstractmethod
    def whole_choice(self, joined: Delta) -> Json: ...

    def start(self, usage: Usage) -> bytes:
        # Benchmark tools would mistake an early empty chunk for the first token.
        return b""

    def feed(self, delta: Delta) -> bytes:
        if delta.usage:
            self._usages[delta.index] = delta.usage
        return b"".join(
            [data(self._envelope | {"choices": [choice]}) for choice in self.chunk_choices(delta)]
        )

    def end(self) -> bytes:
        usage = data(self._envelope | {"choices": [], "usage": self._usage()}) if self._include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def fail(self, error: WeirError) -> bytes:
        return data(error_body(error))

    def whole(self, deltas: list[Delta]) -> Json:
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.index, []).append(delta)
        joined = [join(by_choice[index]) for index in sorted(by_choice)]
        self._usages = {choice.index: choice.usage for choice in joined if choice.usage}
        choices = [self.whole_choice(choice) for choice in joined]
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        # A prompt counts once, however many choices share it.
        firsts = [usage for index, usage in self._usages.items() if index % self.options.n == 0]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        completion = sum(usage.completion_tokens for usage in self._usages.values())
        reasoning = sum(usage.reasoning_tokens for usage in self._usages.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
