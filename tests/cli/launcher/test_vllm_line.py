"""A launch line written for vLLM, with each flag checked by its effect."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import httpx
import pytest
from typer.testing import CliRunner

from harness.servers import start_server, wait_for
from weir import Client
from weir_cli.commands import serve
from weir_cli.main import app
from weir_protocol.settings import read_settings

HELLO = [{"role": "user", "content": "Hello"}]
NEEDLESS = (
    "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 --enable-prefix-caching "
    "--enable-chunked-prefill --trust-remote-code"
)


@pytest.fixture(scope="module")
def moved(tiny_model, tmp_path_factory):
    """The hub's cache has the model only at a tag, so a file that is read without the revision is missing."""
    cache, commit = tmp_path_factory.mktemp("hub"), "a" * 40
    repo = cache / "models--weir--tiny"
    snapshot = shutil.copytree(tiny_model, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "v2").write_text(commit)
    template = snapshot / "chat_template.jinja"
    template.write_text("{{ river }}" + template.read_text())
    line = (
        "weir/tiny --revision v2 --dtype float32 --max-model-len 2k --max_num_seqs 1 -tp 1 --set threads=1 "
        f"--gpu-memory-utilization 0.9 {NEEDLESS}"
    )
    with start_server(
        *line.split(),
        *("--override-generation-config", json.dumps({"temperature": 0, "max_new_tokens": 1500, "x": 1})),
        *("--default-chat-template-kwargs", json.dumps({"river": "Saône"})),
        environment={"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"},
    ) as server:
        yield server


def test_the_start_log_says_what_runs(moved):
    assert re.search(
        r"serving weir/tiny@v2 on cpu; float32 weights; cache of 2,016 tokens \([\d.]+ GiB\); "
        r"context of 2,000 tokens; format hermes",
        moved.log,
    )
    assert "override_generation_config have no effect: ['x']" in moved.log


def test_each_needless_flag_gets_one_line(moved):
    assert re.findall(r"^(\S+) is not needed: ", moved.log, re.MULTILINE) == re.findall(r"--\S+", NEEDLESS)


def test_the_model_has_its_name_its_context_and_its_template_variable(moved):
    [card] = httpx.get(f"{moved.url}/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == ("weir/tiny", 2000)
    with Client(moved.grpc) as client:
        assert client.tokenize(HELLO).prompt.startswith("Saône<|im_start|>")
        assert client.tokenize(HELLO, {"chat_template_kwargs": {"river": "Lys"}}).prompt.startswith("Lys<")


def test_replies_are_greedy_and_capped_and_run_one_at_a_time(moved):
    with Client(moved.grpc) as client, ThreadPoolExecutor() as pool:
        both = pool.submit(client.complete, "Hi", {"n": 2, "max_tokens": 1900, "ignore_eos": True})
        wait_for(lambda: moved.metric("weir_waiting_sequences") == 1)
        first, second = both.result()
    assert (first.usage.completion_tokens, first.content[:40]) == (1500, second.content[:40])


@pytest.fixture
def launched(monkeypatch):
    """The addresses and settings that a line would start a server with, and what it printed."""

    def run(line):
        runs = []
        monkeypatch.setattr(serve, "_run", lambda where, what: runs.append((where, read_settings(what))))
        result = CliRunner().invoke(app, ["serve", *line.split()], env={"COLUMNS": "200"})
        return *(runs[0] if runs else (None, None)), result.output

    return run


@pytest.mark.parametrize(
    ("written", "tokens"),
    [("32k", 32000), ("32K", 32768), ("32.3k", 32300), ("1M", 2**20), ("99", 99), ("auto", 0), ("-1", 0)],
)
def test_a_length_reads_the_same_as_a_flag_and_as_a_setting(launched, written, tokens):
    for line in (f"--max-model-len {written}", f"--set max_model_len={written}"):
        assert launched(line)[1].engine.max_model_len == tokens


def test_vllms_port_moves_tritons_unless_that_was_given(launched):
    addresses, _, printed = launched("--port 8000")
    assert (addresses.port, addresses.http_port, "--http-port is 8010" in printed) == (8000, 8010, True)
    assert launched("--port 8000 --http-port 8000")[0].http_port == 8000


def test_flags_that_turn_something_off(launched):
    engine = launched("--no-enable-prefix-caching --enforce-eager")[1].engine
    assert (engine.prefix_cache, engine.cuda_graphs) == (False, False)


def test_vllms_quantization_rounds_to_fp8_or_names_what_the_checkpoint_says_itself(launched):
    for line in ("--quantize fp8", "--quantization fp8", "-q fp8"):
        assert launched(line)[1].engine.quantize == "fp8"
    _, settings, printed = launched("--quantization awq_marlin")
    assert (settings.engine.quantize, "is not needed" in printed) == ("none", True)


def test_several_gpus_are_the_remote_engines_business(launched):
    _, settings, printed = launched("-tp 2 --engine-url http://127.0.0.1:1")
    assert (settings.engine.urls, "is ignored" in printed) == (["http://127.0.0.1:1"], True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tensor-parallel-size 2", "in front of it with --engine-url"),
        ("a --model b", "names 'b', but 'a' is given"),
        ("--max-model-len 32kb", "'32kb' is not a length"),
        ("--quantization bitsandbytes", "Weir has no 'bitsandbytes'"),
        ("--quantization fp8 --quantize int4", "is fp8, but --quantize is int4"),
        ("--dtype fp8", "dtype: "),
        ("--gpu-memory-utilization 90", "gpu_memory_utilization: Expected `float` <= 1"),
        ("--override-generation-config {temperature:0}", "override_generation_config: not valid JSON"),
        ('--override-generation-config {"top_p":2}', "override_generation_config.top_p: "),
        ('--override-generation-config {"max_new_tokens":0}', "override_generation_config.max_new_tokens: "),
        ("--default-chat-template-kwargs []", "default_chat_template_kwargs: Expected `object`"),
    ],
)
def test_a_bad_line_names_its_fault(launched, line, message):
    _, settings, printed = launched(line)
    assert settings is None
    assert message in printed


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"weir {version('triton-weir')}\n"
