"""While any one request within the limits runs, another stream is never silent for a second."""

import itertools
import time
from random import Random

import httpx
import psutil
import pytest

from harness import schemas
from harness.servers import SMALL, start_server
from harness.witness import Witness
from harness.writing import written

pytestmark = pytest.mark.machine

# One writes calls as JSON, and the other in tags.
DIALECTS = ["hermes", "qwen3_xml"]
WAYS = ["answer", "forced call", "forced strict call", "replayed call", "replayed strict call"]


def fields_for(way, dialect, case):
    if way == "answer":
        return {
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": case.schema}}
        }
    function = {"name": "note", "parameters": case.schema, "strict": "strict" in way}
    fields = {"tools": [{"type": "function", "function": function}]}
    if "forced" in way:
        return fields | {"tool_choice": "required"}
    return fields | {"replay": {"text": written(dialect, "note", case.arguments)}, "max_tokens": 2000}


def requests(dialect):
    """Each way comes twice, with a family of schemas that no other has."""
    random = Random(0)
    families = random.sample(sorted(schemas.HOSTILE), 2 * len(WAYS) * len(DIALECTS))
    own = families[DIALECTS.index(dialect) :: len(DIALECTS)]
    for family, way in zip(own, itertools.cycle(WAYS)):
        size = random.choice([schemas.MOST_BYTES, random.randint(1024, schemas.MOST_BYTES)])
        case = schemas.sized(schemas.HOSTILE[family], size)
        # A large tool is also a long prompt, which would be refused before any other work.
        body = {"messages": [{"role": "user", "content": "Go on."}], "truncate_prompt_tokens": 100}
        yield f"{family}, as {way}", body | {"max_tokens": 24, "seed": 0} | fields_for(way, dialect, case)


def silence_while_the_shim_stands_still(server, seconds):
    """Shows that the witness would notice."""
    shim = [each for each in server.processes() if "shim" in each.cmdline()]
    with Witness(server.url, tokens=8000) as witness:
        for act, wait in ((psutil.Process.suspend, seconds), (psutil.Process.resume, 0.2)):
            for each in shim:
                act(each)
            time.sleep(wait)
    return max(each.seconds for each in witness.silences)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_schema_silences_another_stream(tiny_model, dialect):
    # Made beforehand, since that would hold the GIL against the witness.
    bodies, faults, answered = list(requests(dialect)), [], 0
    with (
        start_server(tiny_model, "--dialect", dialect, "--allow-replay", *SMALL) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        for name, body in bodies:
            with Witness(server.url, tokens=8000) as witness:
                reply = http.post("/v1/chat/completions", json=body)
            faults += [(name, each) for each in witness.silences if each.error or each.seconds >= 1]
            if reply.status_code not in (200, 400, 413):
                faults.append((name, reply.text))
            answered += reply.is_success
        assert silence_while_the_shim_stands_still(server, 1.2) >= 1
    assert faults == []
    # A server that refused them all would have done nothing to stall on.
    assert answered >= len(bodies) / 3
