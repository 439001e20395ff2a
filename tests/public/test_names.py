"""A program that follows the docs keeps working: today's docs, and the last release's.

`released.toml` has the names that the last release's docs showed. Take one out only with an upgrade step in
the changelog.
"""

import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import httpx
import pytest
import typer

from harness import ROOT
from harness.servers import WEIR, free_ports, get, spawn, wait_for
from tests.public.reading import shown
from weir import WeirError
from weir_cli.main import app
from weir_protocol.settings import from_environment, read_settings

_RELEASED = tomllib.loads(Path(__file__).with_name("released.toml").read_text())
RELEASED = {kind: re.split(r",\s+", names.strip()) for kind, names in _RELEASED.items()}
TODAY = shown(ROOT)


class Product:
    """Each method says whether a name of its kind works."""

    def __init__(self, server, http):
        self._server, self._http = server, http
        self._chat = http.get(f"{server.http}/v2/models/chat/config").json()
        self._metrics = http.get("/metrics").text
        self._commands = typer.main.get_command(app).commands

    def imports(self, path):
        try:
            return pkgutil.resolve_name(path) is not None
        except AttributeError:
            return False

    def signatures(self, call):
        """Parameters may have been added since."""
        path, _, names = call.removesuffix(")").partition("(")
        now = [name for name in inspect.signature(pkgutil.resolve_name(path)).parameters if name != "self"]
        return now[: len(names.split())] == names.split()

    def commands(self, line):
        name, *flags = line.split()
        known = self._commands[name].params if name in self._commands else None
        return known and set(flags) <= {flag for each in known for flag in each.opts + each.secondary_opts}

    def settings(self, name):
        """Its variable is read: nonsense in it is refused as a value, or shows in the settings."""
        try:
            return read_settings(from_environment({f"WEIR_{name.upper()}": "?"})) != read_settings({})
        except WeirError as error:
            return name in str(error) and "no such setting" not in error.message

    def routes(self, route):
        method, path = route.replace("{name}", self._server.model).split()
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        body = {
            "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
            "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
            "/detokenize": {"tokens": [100]},
        }.get(path, body)
        return self._http.request(method, path, json=body if method == "POST" else None).status_code == 200

    def fields(self, name):
        """An unknown field is ignored, but nonsense in a known one is refused, or reported as left out."""
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, name: [[1.5]]}
        reply = self._http.post("/v1/chat/completions", json=body).json()
        return name in str(reply.get("error") or reply["choices"][0]["interventions"])

    def inputs(self, tensor):
        return _among(tensor, self._chat["input"])

    def outputs(self, tensor):
        return _among(tensor, self._chat["output"])

    def metrics(self, metric):
        name, *labels = re.findall(r"\w+", metric)
        series = "".join(re.findall(rf"(?m)^{name}(?:_count)?[{{ ].*", self._metrics))
        return series and all(re.search(f'[{{,]{label}="', series) for label in labels)

    def interventions(self, name):
        return f'intervention="{name}"' in self._metrics

    def balancer(self, word):
        """tests/deploy runs the file."""
        return re.search(rf"(?im)^[^#\n]*\b{word}\b", (ROOT / "deploy" / "haproxy.cfg").read_text())


def _among(tensor, tensors):
    name, *kind = tensor.split()
    return any(each["name"] == name and kind in ([], [each["data_type"]]) for each in tensors)


@pytest.fixture(scope="module")
def product(server):
    # The metrics by key appear with a key's first request.
    [port] = free_ports(1)
    with spawn([WEIR, "shim", "--triton", server.grpc, "--port", port, "--api-key", "a-key"], port) as shim:
        shim.wait_until_healthy()
        get(f"{shim.url}/v1/completions", "a-key", {"prompt": "Hi", "max_tokens": 1})
    wait_for(lambda: "weir_key_requests_total{" in get(server.metrics))
    with httpx.Client(base_url=server.url, timeout=120) as http:
        yield Product(server, http)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        pytest.param(kind, names, id=f"{when}-{kind}")
        for when, listed in (("released", RELEASED), ("today", TODAY))
        for kind, names in listed.items()
    ],
)
def test_every_name_that_the_docs_show_works(product, kind, names):
    assert len(names) >= 3
    assert [name for name in names if not getattr(product, kind)(name)] == []


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("imports", "weir.Delta.text"),
        ("signatures", "weir.Client.stream(options prompt)"),
        ("commands", "swim"),
        ("commands", "serve --depth"),
        ("settings", "depth"),
        ("routes", "GET /depth"),
        ("routes", "GET /tokenize"),
        ("fields", "depth"),
        ("inputs", "text_output"),
        ("outputs", "index TYPE_STRING"),
        ("metrics", "weir_requests"),
        ("metrics", "weir_requests_total{depth}"),
        ("interventions", "depth"),
        ("balancer", "DEPTH"),
    ],
)
def test_a_made_up_name_does_not(product, kind, name):
    assert not getattr(product, kind)(name)
