"""The four ways in which the model is served, and the replies that each gives."""

import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import httpx
from msgspec import Struct

from bench import servers
from bench.calls.question import Json, Question
from harness import vllm_server

# Each arm's title.
ARMS = {"vllm": "vLLM", "weir": "Weir", "strict": "Weir, strict", "front": "Weir on vLLM"}
_AT_ONCE = 16
# It holds the prompts of a group, which the strict arm then need not compute again.
_CACHE_GB = 6


class Run(Struct):
    """What one arm answered."""

    origin: str
    # By group, and by question.
    seconds: dict[str, float] = {}
    replies: dict[str, Json] = {}


class Bench(Struct):
    model: str
    threads: int
    vllm_dtype: str
    # Of the arms whose servers are running already.
    urls: Mapping[str, str]

    def run(self, arms: Sequence[str], questions: list[Question]) -> Iterator[tuple[str, Run]]:
        """Each arm as soon as it is done. Only one model is loaded at a time."""
        if own := [arm for arm in ("weir", "strict") if arm in arms]:
            with self._weir("weir", own, {"threads": self.threads, "kv_cache_gb": _CACHE_GB}) as urls:
                yield from _ask(urls, questions).items()
        with ExitStack() as stack:
            engine = self.urls.get("vllm", "")
            if not engine and {"vllm", "front"} & set(arms) - set(self.urls):
                engine = stack.enter_context(self._vllm())
            if "vllm" in arms:
                yield from _ask({"vllm": engine}, questions).items()
            if "front" in arms:
                with self._weir("front", ["front"], {"engine_url": engine}) as urls:
                    yield from _ask(urls, questions).items()

    @contextmanager
    def _weir(self, name: str, arms: list[str], settings: Json) -> Iterator[dict[str, str]]:
        """The address for each of these arms, which share the server of the arm `name`."""
        with ExitStack() as stack:
            shared = self.urls.get(name, "")
            if not shared and set(arms) - set(self.urls):
                shared = stack.enter_context(servers.weir(self.model, settings)).url
            yield {arm: self.urls.get(arm, shared) for arm in arms}

    @contextmanager
    def _vllm(self) -> Iterator[str]:
        flags = ["--dtype", self.vllm_dtype, "--enable-auto-tool-choice", "--tool-call-parser", "granite4"]
        with vllm_server.launch(self.model, flags, threads=self.threads) as server:
            server.wait_until_ready()
            yield server.url


def _ask(urls: Mapping[str, str], questions: list[Question]) -> dict[str, Run]:
    commit = subprocess.getoutput(f"git -C '{Path(__file__).parent}' describe --always --dirty")
    runs = {arm: Run(f"{datetime.now(UTC):%F %R} UTC, from {commit}") for arm in urls}
    with httpx.Client(timeout=3600) as client, ThreadPoolExecutor(_AT_ONCE) as pool:
        for group in sorted({question.group for question in questions}):
            asked = {question.id: question for question in questions if question.group == group}
            for arm, url in urls.items():
                model = client.get(f"{url}/v1/models").raise_for_status().json()["data"][0]["id"]
                bodies = [each.body(strict=arm == "strict") | {"model": model} for each in asked.values()]
                started = time.perf_counter()
                runs[arm].replies |= zip(asked, pool.map(partial(_post, client, url), bodies), strict=True)
                runs[arm].seconds[group] = seconds = time.perf_counter() - started
                print(f"{ARMS[arm]}: {group}: {len(asked)} replies in {seconds:.0f} s", flush=True)
    return runs


def _post(client: httpx.Client, url: str, body: Json) -> Json:
    response = client.post(f"{url}/v1/chat/completions", json=body)
    return dict(response.json()) if response.is_success else {"error": response.text}
