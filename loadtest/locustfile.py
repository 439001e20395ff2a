"""Load on a running server, through Triton's gRPC port and through the shim's event stream.

Locust reports one figure per row, so "tokens per second" appears in its milliseconds column.
"""

import itertools
import time
import uuid
from argparse import ArgumentParser
from collections.abc import Generator, Iterator
from typing import Any, ClassVar, get_args

import msgspec
import requests
from grpc.experimental.gevent import init_gevent
from locust import User, events, task

from weir import Client, WeirError
from weir_protocol.errors import Code

init_gevent()

_SILENCE_SECONDS = 60
_CODES: dict[int, Code] = {400: "invalid_request", 413: "too_large", 429: "overloaded", 503: "unavailable"}


@events.init_command_line_parser.add_listener  # type: ignore[untyped-decorator]
def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--triton", default="127.0.0.1:8001", help="Triton's gRPC address")
    parser.add_argument(
        "--api-key", default="", env_var="LOCUST_API_KEY", is_secret=True, help="For the shim"
    )
    parser.add_argument("--prompt-words", type=int, default=64, help="The length of a prompt")
    parser.add_argument("--max-tokens", type=int, default=64, help="The length of a reply")


class StreamingUser(User):
    abstract = True
    host = "http://127.0.0.1:9000"
    protocol: ClassVar[str]

    def token_counts(self, messages: list[dict[str, str]], options: dict[str, Any]) -> Iterator[int]:
        """How many tokens each chunk of the reply brings."""
        raise NotImplementedError

    @task
    def chat(self) -> None:
        flags = self.environment.parsed_options
        options = {"max_tokens": flags.max_tokens, "min_tokens": flags.max_tokens, "return_token_ids": True}
        start = last = time.perf_counter()
        total = 0
        try:
            for count in filter(None, self.token_counts(_fresh_prompt(flags.prompt_words), options)):
                now = time.perf_counter()
                if total:
                    self._report("time between tokens", 1000 * (now - last) / count)
                else:
                    self._report("time to first token", 1000 * (now - start))
                last, total = now, total + count
        except (WeirError, requests.RequestException) as error:
            self._report("whole reply", 1000 * (time.perf_counter() - start), error)
            # A server that is down would otherwise be asked in a busy loop.
            time.sleep(1)
        else:
            seconds = time.perf_counter() - start
            self._report("whole reply", 1000 * seconds)
            self._report("tokens per second", total / seconds)

    def _report(self, name: str, value: float, error: Exception | None = None) -> None:
        self.environment.events.request.fire(
            request_type=self.protocol, name=name, response_time=value, response_length=0, exception=error
        )


class GrpcUser(StreamingUser):
    protocol = "gRPC"

    def on_start(self) -> None:
        self._client = Client(self.environment.parsed_options.triton)

    def on_stop(self) -> None:
        self._client.close()

    def token_counts(self, messages: list[dict[str, str]], options: dict[str, Any]) -> Iterator[int]:
        return (len(delta.token_ids) for delta in self._client.stream(messages, options))


class SseUser(StreamingUser):
    protocol = "SSE"

    def on_start(self) -> None:
        self._session = requests.Session()
        if key := self.environment.parsed_options.api_key:
            self._session.headers["Authorization"] = f"Bearer {key}"

    def on_stop(self) -> None:
        self._session.close()

    def token_counts(self, messages: list[dict[str, str]], options: dict[str, Any]) -> Iterator[int]:
        url = f"{self.host}/v1/chat/completions"
        body: dict[str, Any] = options | {"messages": messages, "stream": True}
        for chunk in post(self._session, url, body):
            yield sum(len(choice.get("token_ids", ())) for choice in chunk["choices"])


def post(
    session: requests.Session, url: str, body: dict[str, Any], silence: float | None = _SILENCE_SECONDS
) -> Generator[dict[str, Any], None, None]:
    """A stream's events, or a blocking reply as the only one. Closing the generator disconnects."""
    with session.post(url, json=body, stream=True, timeout=silence) as response:
        if not response.ok:
            code = _CODES.get(response.status_code, "server_error")
            raise WeirError(f"HTTP {response.status_code}: {response.text}", code=code)
        if not body["stream"]:
            yield response.json()
            return
        for line in response.iter_lines(1 << 16):
            if line.startswith(b"data: {"):
                event = msgspec.json.decode(line.removeprefix(b"data: "))
                if error := event.get("error") or event.get("response", {}).get("error"):
                    # Not every API has a code for it.
                    code = error["code"] if error.get("code") in get_args(Code) else "server_error"
                    raise WeirError(
                        error["message"], code="unavailable" if "is not serving" in error["message"] else code
                    )
                yield event


def _fresh_prompt(words: int) -> list[dict[str, str]]:
    # The prompt starts with random text, so that it misses the prefix cache.
    filler = itertools.cycle(["river", "stone", "mill", "bridge", "heron", "flood", "gate"])
    text = " ".join(itertools.islice(filler, words))
    return [{"role": "user", "content": f"{uuid.uuid4().hex[:8]} Tell a long story with these words: {text}"}]
