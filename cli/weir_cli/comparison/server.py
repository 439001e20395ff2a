"""One OpenAI-compatible server, and the requests that go to it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import Struct
from yarl import URL

from weir_cli.comparison.replies import Completion, Reply, joined
from weir_cli.comparison.saved import Json
from weir_protocol.errors import WeirError, checked, parse_json

# Of a stream's line, which may hold a whole call.
_LONGEST_LINE = 16 << 20
_LONGEST_ERROR = 300
_FAULTS = aiohttp.ClientError, HttpProcessingError, TimeoutError


class Run(NamedTuple):
    """A server's replies, in the order of the requests."""

    replies: list[Reply]
    seconds: float
    models: list[str]


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


class Server:
    """`letter` is the one in its flags, as in `--key-a`."""

    def __init__(self, letter: str, url: str, key: str, model: str | None, timeout: float) -> None:
        self.letter, self.url = letter, url
        self._api = _api_of(url)
        self._key, self._timeout = key.strip(), timeout
        if not (self._key.isascii() and self._key.isprintable()):
            raise WeirError("has a character that cannot be in a key", f"--key-{letter}")
        # Those that it may be asked for. The first is for a request that names none of them.
        self._models = [model] if model else []

    async def check(self) -> None:
        """That it answers and takes the key. It learns the server's models too."""
        try:
            async with (
                self._session() as session,
                session.get(self._api / "models", allow_redirects=False) as got,
            ):
                self._check_key(got)
                status, data = got.status, await got.read()
        except _FAULTS as error:
            raise WeirError(f"{self.url} does not answer: {self._describe(error)}") from None
        if self._models:
            return
        try:
            self._models = [model.id for model in checked(parse_json(data, ""), _Models).data]
        except WeirError:
            # Not every server lists its models. Each request then keeps its own.
            if status >= 500:
                raise WeirError(f"{self.url} is not ready: {self._refusal(status, data)}") from None

    async def run(self, bodies: list[Json], concurrency: int, done: Callable[[], None]) -> Run:
        bodies = list(map(self._prepared, bodies))
        replies, waiting = [Reply()] * len(bodies), enumerate(bodies)

        async def work(session: aiohttp.ClientSession) -> None:
            for number, body in waiting:
                replies[number] = await self._ask(session, body)
                done()

        started = time.perf_counter()
        async with self._session() as session:
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(concurrency, len(bodies))):
                        workers.create_task(work(session))
            except* WeirError as refusals:
                raise refusals.exceptions[0] from None
        models = sorted({name for body in bodies if isinstance(name := body.get("model"), str)})
        return Run(replies, time.perf_counter() - started, models)

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self._timeout),
            read_bufsize=_LONGEST_LINE,
        )

    def _prepared(self, body: Json) -> Json:
        if self._models and body.get("model") not in self._models:
            body = body | {"model": self._models[0]}
        return body | {"stream_options": {"include_usage": True}} if body.get("stream") else body

    async def _ask(self, session: aiohttp.ClientSession, body: Json) -> Reply:
        started = time.perf_counter()
        try:
            # A redirect could take users' text to a server that nobody named.
            async with session.post(self._api / "chat/completions", json=body, allow_redirects=False) as got:
                self._check_key(got)
                reply = await self._read(got, started)
        except _FAULTS as error:
            reply = Reply(error=self._describe(error))
        reply.seconds = time.perf_counter() - started
        return reply

    async def _read(self, response: aiohttp.ClientResponse, started: float) -> Reply:
        if response.status != 200:
            return Reply(error=self._refusal(response.status, await response.read()))
        chunks, first = [], None
        try:
            if response.content_type != "text/event-stream":
                chunks.append(_completion(await response.read()))
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                    chunks.append(_completion(data))
                    if first is None and chunks[-1].has_output:
                        first = time.perf_counter() - started
        except WeirError as error:
            return Reply(error=self._safe(f"not a chat completion: {error}"))
        if failed := next((chunk.error for chunk in chunks if chunk.error), None):
            return Reply(error=self._safe(_message(failed)))
        reply = joined(chunks)
        reply.first_token_seconds = first
        return reply

    def _check_key(self, response: aiohttp.ClientResponse) -> None:
        if response.status == 401:
            fault = "refused the key" if self._key else "needs a key"
            where = f"--key-{self.letter} or COMPARE_KEY_{self.letter.upper()}"
            raise WeirError(f"{self.url} {fault} (HTTP 401); give its key in {where}")

    def _refusal(self, status: int, data: bytes) -> str:
        try:
            message = _message(parse_json(data, ""))
        except WeirError:
            message = data.decode(errors="replace")
        return self._safe(f"HTTP {status}: {message}")

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no whole reply in {self._timeout:g} s; see --timeout"
        return self._safe(str(error) or type(error).__name__)

    def _safe(self, text: str) -> str:
        """A server's error may quote the key."""
        return (text.replace(self._key, "[key]") if self._key else text)[:_LONGEST_ERROR]


def _api_of(url: str) -> URL:
    try:
        parsed = URL(url.strip())
    except ValueError:
        parsed = URL()
    # None of these errors quotes the address, which may hold a secret.
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise WeirError("must be a server's address, such as http://127.0.0.1:9000", "--url")
    if parsed.user or parsed.password or parsed.query_string:
        raise WeirError("takes no password and no query; give a key in --key-a or --key-b", "--url")
    return parsed.with_path(parsed.path.rstrip("/").removesuffix("/v1") + "/v1")


def _completion(data: bytes) -> Completion:
    return checked(parse_json(data, ""), Completion)


def _message(error: Any) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return str(error)
