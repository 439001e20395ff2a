"""The soak's named keys, and whether the metrics count for each what it sent."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.servers import get

# They take turns. gRPC goes straight to Triton, which knows no keys, and counts under the empty name.
TEAMS = {"red": 1, "green": 1, "blue": 2}
# The soak's own requests, the witness among them, have a key apart.
OWN = "soak"
REQUESTS = "weir_key_requests_total"
# Each is a share of a total.
_TOTALS = {
    REQUESTS: "weir_requests_total",
    "weir_key_prompt_tokens_total": "weir_prompt_tokens_total",
    "weir_key_decoded_tokens_total": "weir_decoded_tokens_total",
}
_AUDITED = 50
# The decoder pushes its metrics on a timer.
_PUSH_SECONDS = 1.5


def secret(name: str) -> str:
    return f"secret-of-{name}"


def team_of(number: int) -> str:
    return list(TEAMS)[number % len(TEAMS)]


def save_keys(file: Path) -> Path:
    weights = TEAMS | {OWN: 1}
    file.write_text(
        json.dumps([{"name": name, "key": secret(name), "weight": weights[name]} for name in weights])
    )
    return file


def by_key(page: str) -> Counter[tuple[str, str]]:
    """By metric and key, from a page of metrics. What no key accounts for is under the empty name."""
    found = Counter[tuple[str, str]]()
    for share, total in _TOTALS.items():
        found[share, ""] = sum(round(float(each)) for each in re.findall(rf"(?m)^{total}\b.* (\S+)$", page))
        for name, value in re.findall(rf'(?m)^{share}\{{.*\bkey="(.*?)".* (\S+)$', page):
            found[share, name] += round(float(value))
            found[share, ""] -= round(float(value))
    return found


def out_of_bounds(counted: Counter[tuple[str, str]], bounds: Mapping[str, tuple[int, int]]) -> Iterator[str]:
    for name, (fewest, most) in bounds.items():
        if not fewest <= (requests := counted[REQUESTS, name]) <= most:
            yield f"the metrics count {requests} requests for {name}, not {fewest} to {most}"


def audit(url: str) -> Iterator[str]:
    """On an idle server, each team's counters must rise by exactly the usage in its replies."""

    def ask(number: int) -> Counter[tuple[str, str]]:
        name = team_of(number)
        body = {"prompt": "mill " * (number + 1), "max_tokens": number + 1, "ignore_eos": True}
        usage = json.loads(get(f"{url}/v1/completions", secret(name), body))["usage"]
        amounts = 1, usage["prompt_tokens"], usage["completion_tokens"]
        return Counter({(share, name): amount for share, amount in zip(_TOTALS, amounts, strict=True)})

    def settled() -> Counter[tuple[str, str]]:
        time.sleep(_PUSH_SECONDS)
        return by_key(get(f"{url}/metrics"))

    before = settled()
    with ThreadPoolExecutor(len(TEAMS) * 4) as pool:
        used = sum(pool.map(ask, range(_AUDITED)), Counter[tuple[str, str]]())
    after = settled()
    for each in sorted({*used, *after}):
        if (rise := after[each] - before[each]) != used[each]:
            yield f"{each[0]} of {each[1] or 'no key'} rose by {rise}, not by {used[each]}"
