"""Metrics that need the real sampler, on real Triton."""

import httpx

from harness.servers import wait_for
from tests.engine.steps.support import vocabulary


def test_a_rollback_is_counted_under_its_own_guard(server):
    def counts():
        guards = ("content_loop", "fuzzy_repetition", "inter_tool_prose")
        return [server.metric(f'weir_rollbacks_total{{guard="{guard}"}}') for guard in guards]

    before, [red] = counts(), vocabulary().encode(" red")
    body = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {red: 100}, "temperature": 0}
    reply = httpx.post(
        f"{server.url}/v1/chat/completions", json=body | {"max_tokens": 400, "guards": "eager"}, timeout=120
    )
    assert reply.json()["choices"][0]["guard"] == "content_loop"
    wait_for(lambda: counts() != before)
    assert counts() == [before[0] + 2, *before[1:]]
