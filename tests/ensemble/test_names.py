"""Two Weir models under names of their own, on one Triton that no launcher started."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from typer.testing import CliRunner

from harness.dumps import read_records
from harness.servers import WEIR, Server, free_ports, wait_for
from weir import Client, WeirError
from weir_cli.launcher.server import REPOSITORY
from weir_cli.launcher.wheel import find_wheel
from weir_cli.main import app

DOCS = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text()
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXTS = {"big": 8000, "small": 512}


def add_model(folder, name, model, **settings):
    """With the commands that the docs give."""
    [function] = re.findall(r"```sh\n(add_model\(\).*?\n}\n)", DOCS, re.DOTALL)
    subprocess.run(["sh", "-ec", f"{function}add_model {name} '{model}'"], cwd=folder, check=True)
    for key, value in settings.items():
        role = "postprocess" if key == "dump" else "decoder"
        with (folder / "models" / f"{name}-{role}" / "config.pbtxt").open("a") as config:
            config.write(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n')


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    shutil.copytree(REPOSITORY, folder / "model_repository", ignore=shutil.ignore_patterns("weir_*"))
    both = {"model": tiny_model, "threads": 1, "kv_cache_gb": 0.25, "max_sequences": 2}
    add_model(folder, "big", **both, served_model_name="big", max_model_len=CONTEXTS["big"])
    dump = folder / "dump.jsonl"
    add_model(folder, "small", **both, served_model_name="small", max_model_len=CONTEXTS["small"], dump=dump)
    wheel = find_wheel()
    wheel.link_backend(folder)
    grpc, metrics, *ports = free_ports(4)
    address, shims = f"127.0.0.1:{grpc}", dict(zip(CONTEXTS, ports, strict=True))
    commands = [
        f"{wheel.binary} --model-repository=models --backend-directory={folder} --allow-http=false "
        f"--grpc-address=127.0.0.1 --grpc-port={grpc} --metrics-address=127.0.0.1 --metrics-port={metrics} "
        "--exit-timeout-secs=3",
        *(f"{WEIR} shim --triton {address} --triton-model {n} --port {port}" for n, port in shims.items()),
    ]
    with ExitStack() as stack:
        for command in commands:
            process = subprocess.Popen(command.split(), cwd=folder, env=wheel.environment(os.environ))
            stack.callback(stack.enter_context(process).terminate)
        urls = {name: f"http://127.0.0.1:{port}" for name, port in shims.items()}
        wait_for(lambda: all(map(healthy, urls.values())), seconds=300, every=0.5)
        metric = Server(None, "", "", address, f"http://127.0.0.1:{metrics}/metrics", None).metric
        yield SimpleNamespace(grpc=address, urls=urls, metric=metric, dump=dump)


def healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").status_code == 200


@pytest.mark.parametrize("name", CONTEXTS)
def test_each_shim_serves_its_own_model(shared, name):
    url = shared.urls[name]
    [card] = httpx.get(f"{url}/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == (name, CONTEXTS[name])
    assert httpx.post(f"{url}/tokenize", json={"prompt": "Hi"}).json()["max_model_len"] == CONTEXTS[name]
    body = {"model": name, "messages": HELLO, "max_tokens": 3, "ignore_eos": True}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()
    assert reply["usage"]["completion_tokens"] == 3


def test_a_long_reply_does_not_stall(shared):
    with Client(shared.grpc, "big") as client:
        [reply] = client.complete("Hi", {"max_tokens": 3000, "ignore_eos": True})
    assert reply.usage.completion_tokens == 3000


def test_a_cancel_halts_the_right_decoder_and_each_has_its_own_metrics(shared):
    halted = 'weir_requests_total{model="big-decoder",outcome="halted"}'
    with Client(shared.grpc, "big") as client, closing(client.stream("Hi", {"ignore_eos": True})) as stream:
        next(stream)
        wait_for(lambda: shared.metric('weir_open_streams{model="big-decoder"}') == 1)
        assert shared.metric('weir_open_streams{model="small-decoder"}') == 0
    wait_for(lambda: shared.metric(halted) == 1, seconds=10)


def test_only_the_model_with_a_dump_is_dumped(shared):
    for name in CONTEXTS:
        with Client(shared.grpc, name) as client:
            client.complete(HELLO, {"max_tokens": 2}, request_id=f"to-{name}")
    assert [r.request.request_id for r in read_records(shared.dump)][-1:] == ["to-small"]
    assert "to-big" not in shared.dump.read_text()


@pytest.mark.parametrize(
    ("name", "cause"), [("chat", "no model 'chat'.*--triton-model"), ("big-decoder", "not a Weir ensemble")]
)
def test_a_wrong_name_is_explained(shared, name, cause):
    with Client(shared.grpc, name) as client:
        assert not client.ready()
        with pytest.raises(WeirError, match=cause):
            client.info()


def test_chat_takes_the_name(shared):
    flags = ["--triton", shared.grpc, "--triton-model", "small", "--max-tokens", "2", "--temperature", "0"]
    assert "[cut short: out of tokens]" in CliRunner().invoke(app, ["chat", *flags], input="Hi\n").output
