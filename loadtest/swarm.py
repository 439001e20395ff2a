"""The soak's locust users. They run in their own process, since gevent monkey-patches it."""

import sys
import time
from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing

import gevent  # type: ignore[import-untyped]
import msgspec
from locust import User, task
from locust.env import Environment
from locust.exception import StopUser

# isort: split
# These import ssl, which locust must patch first.
import requests
import typer

from loadtest import hostile
from loadtest.apis import APIS, raw_prompt
from loadtest.cases import Case, Cases, WrongReply, seeded
from loadtest.keys import secret, team_of
from loadtest.locustfile import post
from loadtest.report import WORKER_ENDED, Attempt, Outcome, Result
from weir import Client, Delta, WeirError, join

_USERS = 64
_MOST_SEEDED = 200
_RETRY_SECONDS, _MOST_RETRIES = 1, 300
# A prime, so that they do not fall in step with the samples of memory.
_HOSTILE_EVERY = 619
_HOSTILE_PATIENCE = 4
_REFUSALS = ("invalid_request", "context_length_exceeded", "too_large", "overloaded")
# As Java's client sends by default. Every fourth user does.
_HTTP2_OFFER = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}


class Hung(Exception):
    """Not a TimeoutError, which requests would turn into an error of its own."""


class Caller:
    """One client's connections."""

    def __init__(self, url: str, triton: str, patience: float, http2: bool) -> None:
        self._url, self._patience = url, patience
        self._client, self._session = Client(triton), requests.Session()
        # A proxy from the environment must not come between.
        self._session.trust_env = False
        self._session.headers.update(_HTTP2_OFFER if http2 else {})

    def close(self) -> None:
        self._client.close()
        self._session.close()

    def result(self, number: int, case: Case) -> Result:
        """A request that finds the server unavailable is sent again, so that each gets its reply checked."""
        failed: list[Attempt] = []
        key = "" if case.api == "gRPC" else team_of(number)
        self._session.headers["x-api-key"] = secret(key)
        while True:
            began = time.monotonic()
            try:
                outcome, detail = self._outcome(case)
                break
            except WeirError as error:
                failed.append(Attempt(began, time.monotonic(), str(error)))
                if len(failed) == _MOST_RETRIES:
                    outcome, detail = "hung", f"the server stayed away: {error}"
                    break
                time.sleep(_RETRY_SECONDS)
        prompts = len(case.options.get("prompt", [""]))
        about = key, case.hostile, prompts, began, time.monotonic()
        return Result(number, case.kind, case.api, outcome, detail, failed, *about)

    def _outcome(self, case: Case) -> tuple[Outcome, str]:
        got: list[Delta] = []
        # A hostile request gets no more than its share, however much work it is.
        patience = self._patience * (_HOSTILE_PATIENCE if case.hostile else 1)
        try:
            with gevent.Timeout(patience, Hung), closing(self._deltas(case)) as deltas:
                if case.seconds or case.chunks:
                    return _abandon(case, deltas), ""
                got.extend(deltas)
                case.check(_choices(got))
        except Hung:
            ends = {choice.index: choice.finish_reason for choice in _choices(got)[:4]}
            return (
                "hung",
                f"no end after {patience} s; of {len(case.checks)} choices, these began: {ends}",
            )
        except WeirError as error:
            if case.hostile and error.code in _REFUSALS:
                return "refused", error.message
            if error.code in ("unavailable", "overloaded") or WORKER_ENDED in error.message:
                raise
            if not (case.refused and error.code == "invalid_request" and case.refused in str(error)):
                return "wrong", str(error)
        except (WrongReply, requests.RequestException, KeyError) as error:
            return "wrong", repr(error)
        return "right", ""

    def _deltas(self, case: Case) -> Generator[Delta, None, None]:
        if case.api == "gRPC":
            ask = self._client.stream if case.stream else self._client.complete
            yield from ask(case.messages, case.options)
            return
        api = APIS[case.api]
        body = api.body(case) | {"stream": case.stream}
        with closing(post(self._session, self._url + api.path, body, silence=None)) as events:
            for event in events:
                yield from api.read(event)


def _choices(deltas: Iterable[Delta]) -> list[Delta]:
    parts: defaultdict[int, list[Delta]] = defaultdict(list)
    for delta in deltas:
        parts[delta.index].append(delta)
    return [join(parts[index]) for index in sorted(parts)]


def _abandon(case: Case, deltas: Iterable[Delta]) -> Outcome:
    seen, finished = 0, False
    with gevent.Timeout(case.seconds, False):
        for delta in deltas:
            seen += bool(delta.content or delta.calls)
            finished |= bool(delta.finish_reason)
            if seen == case.chunks:
                break
        else:
            if not finished:
                raise WrongReply("it broke off with no error")
            return "right"
    return "left midway" if seen else "left early"


def main(url: str, triton: str, count: int, patience: float = 50, images: bool = False) -> None:
    """Send `count` requests to the server, and print each `Result` as a line of JSON."""
    # Each gRPC call waits on one of these threads. With the usual ten, a message waits seconds for its turn.
    gevent.get_hub().threadpool.maxsize = 4 * _USERS
    with Client(triton) as client:
        alone = [_alone(client, seeded(which)) for which in range(min(count // 10 + 1, _MOST_SEEDED))]
    # Even a short run has each kind. The images are made now, since that would hold up every user.
    kinds = hostile.kinds(images)
    for kind in kinds:
        kind(0)
    cases = Cases(alone, kinds, min(_HOSTILE_EVERY, max(count // len(kinds), 10)))
    numbers, users = iter(range(count)), iter(range(_USERS))

    class SoakUser(User):
        def on_start(self) -> None:
            self._caller = Caller(url, triton, patience, http2=next(users) % 4 == 0)

        def on_stop(self) -> None:
            self._caller.close()

        @task
        def ask(self) -> None:
            if (number := next(numbers, None)) is None:
                raise StopUser
            sys.stdout.buffer.write(msgspec.json.encode(self._caller.result(number, cases[number])) + b"\n")
            sys.stdout.buffer.flush()

    runner = Environment(user_classes=[SoakUser]).create_local_runner()
    runner.spawn_users({SoakUser.__name__: _USERS}, wait=True)


def _alone(client: Client, case: Case) -> list[Delta]:
    # A unique salt keeps this reference answer from using any other request's cached blocks.
    options = case.options | {"cache_salt": f"alone {case.options['seed']}"}
    return client.complete(raw_prompt(case) if case.api == "completions" else case.messages, options)


if __name__ == "__main__":
    typer.run(main)
