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

from loadtest import memory
from loadtest.apis import APIS, raw_prompt
from loadtest.cases import Case, Cases, WrongReply, seeded
from loadtest.locustfile import post
from loadtest.report import Outcome, Result, Run
from weir import Client, Delta, WeirError, join

_USERS = 16
_MEMORY_SAMPLES = 50
_MOST_SEEDED = 200


class Hung(Exception):
    """Not a TimeoutError, which requests would turn into an error of its own."""


class Caller:
    """One client's connections."""

    def __init__(self, url: str, triton: str, patience: float) -> None:
        self._url, self._patience = url, patience
        self._client, self._session = Client(triton), requests.Session()
        # A proxy from the environment must not come between.
        self._session.trust_env = False

    def close(self) -> None:
        self._client.close()
        self._session.close()

    def outcome(self, case: Case) -> tuple[Outcome, str]:
        try:
            with gevent.Timeout(self._patience, Hung), closing(self._deltas(case)) as deltas:
                if case.seconds or case.chunks:
                    return _abandon(case, deltas), ""
                case.check(_choices(deltas))
        except Hung:
            return "hung", f"no end after {self._patience} s"
        except WeirError as error:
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
        with closing(post(self._session, self._url + api.path, body)) as events:
            for event in events:
                yield from api.read(event)


def _choices(deltas: Iterable[Delta]) -> list[Delta]:
    parts: defaultdict[int, list[Delta]] = defaultdict(list)
    for delta in deltas:
        parts[delta.index].append(delta)
    return [join(parts[index]) for index in sorted(parts)]


def _abandon(case: Case, deltas: Iterable[Delta]) -> Outcome:
    seen = 0
    with gevent.Timeout(case.seconds, False):
        for delta in deltas:
            seen += bool(delta.content or delta.calls)
            if seen == case.chunks:
                break
        else:
            raise WrongReply("ended before it could be abandoned")
    return "left midway" if seen else "left early"


def main(url: str, triton: str, pid: int, count: int, patience: float = 50) -> None:
    """Send `count` requests to the server whose launcher is `pid`, and print the `Run` as JSON."""
    with Client(triton) as client:
        cases = Cases([_alone(client, seeded(which)) for which in range(min(count // 10 + 1, _MOST_SEEDED))])
    numbers, run = iter(range(count)), Run([], [], 0)
    sample_at = {count // 2 + count * step // (2 * _MEMORY_SAMPLES) for step in range(_MEMORY_SAMPLES)}

    class SoakUser(User):
        def on_start(self) -> None:
            self._caller = Caller(url, triton, patience)

        def on_stop(self) -> None:
            self._caller.close()

        @task
        def ask(self) -> None:
            if (number := next(numbers, None)) is None:
                raise StopUser
            if number in sample_at:
                run.memory.append(memory.sample(pid))
            case = cases[number]
            run.results.append(Result(number, case.kind, case.api, *self._caller.outcome(case)))

    started = time.monotonic()
    runner = Environment(user_classes=[SoakUser]).create_local_runner()
    runner.spawn_users({SoakUser.__name__: _USERS}, wait=True)
    run.seconds = time.monotonic() - started
    sys.stdout.buffer.write(msgspec.json.encode(run))


def _alone(client: Client, case: Case) -> list[Delta]:
    # A unique salt keeps this reference answer from using any other request's cached blocks.
    options = case.options | {"cache_salt": f"alone {case.options['seed']}"}
    return client.complete(raw_prompt(case) if case.api == "completions" else case.messages, options)


if __name__ == "__main__":
    typer.run(main)
