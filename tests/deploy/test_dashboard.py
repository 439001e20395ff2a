"""The dashboard's queries, answered by a real Prometheus that scrapes a real server."""

import json
import math
import re

import httpx
import pytest

from harness.servers import wait_for
from tests.deploy.programs import DEPLOY, start_prometheus

pytestmark = pytest.mark.deploy

PANELS = json.loads((DEPLOY / "grafana" / "weir.json").read_text())["panels"]
TARGETS = {f"{panel['title']} {target['refId']}": target for panel in PANELS for target in panel["targets"]}


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    """Asks a Prometheus that has scraped the server before and after some traffic."""

    def query(expression):
        reply = client.get("/api/v1/query", params={"query": expression.replace("$__rate_interval", "10m")})
        assert reply.status_code == 200, reply.text
        return reply.json()["data"]["result"]

    def scraped_all():
        return query(f"weir_decoded_tokens_total == {server.metric('weir_decoded_tokens_total')}")

    folder = tmp_path_factory.mktemp("prometheus")
    with start_prometheus(server.metrics, folder) as url, httpx.Client(base_url=url, timeout=60) as client:
        wait_for(lambda: client.get("/-/ready").is_success and scraped_all(), seconds=120, every=0.2)
        send_traffic(server)
        wait_for(lambda: not server.metric("weir_open_streams"))
        wait_for(scraped_all, seconds=120, every=0.2)
        yield query


def send_traffic(server):
    """A cache hit, drafts and a loop."""
    messages = [{"role": "user", "content": "How high is the water at the weir? " * 20}]
    schema = {"const": {"level": "The water stands two metres above the crest of the weir."}}
    for more in (
        {"max_tokens": 200, "ignore_eos": True},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "level", "schema": schema}}},
        {"replay": {"text": "The water is high and rising. " * 300, "end": "eos"}, "guards": "eager"},
    ):
        body = {"messages": messages, "temperature": 0} | more
        httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).raise_for_status()


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_each_query_draws_a_line_with_the_labels_of_its_legend(query, target):
    series = query(target["expr"])
    assert series
    for line in series:
        assert math.isfinite(float(line["value"][1]))
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(line["metric"])


@pytest.mark.parametrize(
    "name",
    [
        "Tokens a second A",
        "Requests by outcome A",
        "Prefix cache hit rate A",
        "Draft acceptance A",
        "Stops by guard A",
        "Interventions A",
    ],
)
def test_traffic_shows_on_the_dashboard(query, name):
    assert max(float(line["value"][1]) for line in query(TARGETS[name]["expr"])) > 0
