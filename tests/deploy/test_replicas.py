"""Two real replicas behind the shipped HAProxy configuration, called by the SDKs as they come."""

import json
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import pytest

from harness.servers import SMALL, free_ports, launch, wait_for
from tests.deploy.programs import DEPLOY, is_open, start_balancer, start_dns

pytestmark = pytest.mark.deploy

# Every conversation has it, so it must not decide where one goes.
SYSTEM = 'You are an agent. Messages look like {"role": "user", "content": "hi"}. ' * 30
ENDLESS = {"ignore_eos": True, "guards": False}
BOTH = {"replica1", "replica2"}


@pytest.fixture(scope="module")
def start_replica(tiny_model, tmp_path_factory):
    flags = ("--model", tiny_model, "--served-model-name", "tiny", *SMALL)
    # The one that is killed cannot remove its folder.
    environment = {"TMPDIR": str(tmp_path_factory.mktemp("replica"))}
    with ExitStack() as stack:
        yield lambda *more: stack.enter_context(launch(*flags, *more, environment=environment))


@pytest.fixture(scope="module")
def replicas(start_replica):
    both = {"replica1": start_replica(), "replica2": start_replica()}
    for replica in both.values():
        replica.wait_until_ready()
    return both


@pytest.fixture
def balancer(replicas):
    with start_balancer(*(replica.url for replica in replicas.values())) as url:
        yield url


@pytest.fixture
def gpt(balancer):
    with openai.OpenAI(base_url=f"{balancer}/v1", api_key="unused", max_retries=0, timeout=240) as client:
        yield client


@pytest.fixture
def claude(balancer):
    with anthropic.Anthropic(base_url=balancer, api_key="unused", max_retries=0, timeout=240) as client:
        yield client


def turns(texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def task(name):
    return f"Task {name}: " + 'measure the "flow" of the Saône.\n' * 6


# Each of these sends a conversation so far, and gives its replica, its prompt's tokens and those cached.


def chat(gpt, claude, texts, **more):
    messages = [{"role": "system", "content": SYSTEM}, *turns(texts)]
    raw = gpt.chat.completions.with_raw_response.create(model="tiny", messages=messages, max_tokens=1, **more)
    usage = raw.parse().usage
    return raw.headers["x-replica"], usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def completions(gpt, claude, texts):
    raw = gpt.completions.with_raw_response.create(
        model="tiny", prompt=texts[0] * 2 + "".join(texts), max_tokens=1
    )
    usage = raw.parse().usage
    return raw.headers["x-replica"], usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def responses(gpt, claude, texts):
    items = turns(texts) if texts[1:] else texts[0]
    raw = gpt.responses.with_raw_response.create(
        model="tiny", instructions=SYSTEM, input=items, max_output_tokens=1
    )
    usage = raw.parse().usage
    return raw.headers["x-replica"], usage.input_tokens, usage.input_tokens_details.cached_tokens


def messages(gpt, claude, texts):
    *earlier, last = turns(texts)
    last["content"] = [{"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}]
    raw = claude.messages.with_raw_response.create(
        model="tiny", system=SYSTEM, messages=[*earlier, last], max_tokens=1
    )
    usage = raw.parse().usage
    cached = usage.cache_read_input_tokens
    return raw.headers["x-replica"], usage.input_tokens + cached, cached


@pytest.mark.parametrize("send", [chat, completions, responses, messages])
def test_conversations_are_spread_and_each_finds_its_last_turn_cached(gpt, claude, send):
    used = set()
    for number in range(8):
        texts = [task(f"{send.__name__} {number}")]
        home, before, _ = send(gpt, claude, texts)
        for turn in range(2):
            texts += ["It is high.", task(f"{number}.{turn}")]
            replica, prompt, cached = send(gpt, claude, texts)
            assert replica == home
            # The cache holds whole blocks.
            assert cached >= before - 32
            before = prompt
        used.add(home)
    assert used == BOTH


@pytest.mark.parametrize(
    "name", ["x-session-id", "session-id", "x-claude-code-session-id", "prompt_cache_key"]
)
def test_a_named_conversation_stays_even_when_its_history_is_rewritten(gpt, name):
    def replica(conversation, text):
        where = "extra_body" if name == "prompt_cache_key" else "extra_headers"
        return chat(gpt, None, [text], **{where: {name: f"conversation {conversation}"}})[0]

    homes = [replica(number, "The same start.") for number in range(8)]
    assert set(homes) == BOTH
    assert [replica(number, f"Summary {number}.") for number in range(8)] == homes


def test_a_conversation_stays_however_its_json_is_written_and_however_large_it_grows(balancer):
    def replica(body, **style):
        reply = client.post("/v1/chat/completions", content=json.dumps(body | {"max_tokens": 1}, **style))
        assert reply.status_code == 200, reply.text
        return reply.headers["x-replica"]

    used = set()
    with httpx.Client(base_url=balancer, timeout=240) as client:
        for number in range(8):
            body = {"messages": turns([f"水位 {number} [{{\\"])}
            used.add(home := replica(body))
            body = {"messages": turns([f"水位 {number} [{{\\", "High.", "And now?"])}
            assert replica(body, sort_keys=True, indent=2) == home
            # Both fields are ignored. One fills half of the balancer's buffer, and one overflows it.
            assert replica({"user": '"\n' * 130_000, **body, "metadata": {"a": "x" * 2_000_000}}) == home
    assert used == BOTH


def open_stream(gpt, text, max_tokens=8000):
    return gpt.chat.completions.create(
        model="tiny",
        messages=turns([text]),
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        extra_body=ENDLESS,
    )


def home_of(stream):
    return stream.response.headers["x-replica"]


def test_a_crowd_with_one_first_message_is_spread_and_its_streams_end_when_it_leaves(gpt, replicas):
    def total(name):
        return sum(replica.metric(name) for replica in replicas.values())

    with ExitStack() as stack:
        streams = [stack.enter_context(open_stream(gpt, "Hello")) for _ in range(12)]
        assert len({home_of(stream) for stream in streams[:8]}) == 1
        assert {home_of(stream) for stream in streams} == BOTH
        # Text arrives while all are still being written, so nothing is held back.
        assert any(chunk.choices[0].delta.content for chunk in streams[-1])
        wait_for(lambda: total("weir_open_streams") == 12)
    wait_for(lambda: total('weir_requests_total{outcome="halted"}') == 12, seconds=60)


def test_a_replicas_refusal_reaches_the_client(gpt):
    with pytest.raises(openai.BadRequestError):
        chat(gpt, None, ["Hi"], temperature=-1)
    with pytest.raises(openai.APIStatusError) as refusal:
        chat(gpt, None, ["x" * 9_000_000])
    assert refusal.value.status_code == 413


def test_with_no_replica_up_the_error_says_so():
    with start_balancer(*(f"127.0.0.1:{port}" for port in free_ports(2))) as url:
        assert httpx.get(f"{url}/health", timeout=60).status_code == 503
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        with client, pytest.raises(openai.InternalServerError) as error:
            chat(client, None, ["Hi"])
    assert error.value.body["message"] == "no replica is ready"


def test_replicas_are_found_by_name_as_in_kubernetes(replicas, tmp_path):
    shipped = (DEPLOY / "haproxy.cfg").read_text()
    assert "parse-resolv-conf" in shipped
    name = replicas["replica1"].url.replace("http://127.0.0.1", "replicas.test")
    with start_dns() as dns:
        (config := tmp_path / "haproxy.cfg").write_text(
            shipped.replace("parse-resolv-conf", f"nameserver test {dns}")
        )
        with start_balancer(config=config, REPLICAS_NAME=name) as url:
            wait_for(lambda: httpx.get(f"{url}/v1/models", timeout=60).is_success, seconds=60, every=0.2)


def read(stream):
    try:
        return [chunk.choices[0].finish_reason for chunk in stream][-1]
    except Exception as error:
        return error


def test_a_rolling_upgrade_fails_no_request(gpt, replicas, start_replica):
    """The steps of docs/replicas.md, for one replica."""

    def homes(name):
        return {chat(gpt, None, [task(f"{name} {number}")])[0] for number in range(8)}

    old, port = replicas["replica1"], httpx.URL(replicas["replica1"].url).port
    with ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(lambda number: open_stream(gpt, task(number), 1000), range(8)))
        assert set(map(home_of, streams)) == BOTH
        endings = pool.map(read, streams)
        assert old.metric("weir_open_streams") > 0
        old.process.terminate()
        while old.process.poll() is None:
            homes("while it drains")
        assert (old.process.returncode, set(endings)) == (0, {"length"})
    assert homes("while it is gone") == {"replica2"}

    new = replicas["replica1"] = start_replica("--port", port)
    new.url = old.url
    new.wait_until_healthy()
    wait_for(lambda: "replica1" in homes(secrets.token_hex(4)), seconds=60)


def kill(replica):
    """As if its machine were gone: all its processes are frozen first, so none sees another die."""
    launcher = psutil.Process(replica.process.pid)
    processes = [launcher, *launcher.children(recursive=True)]
    mapped = {file.path for process in processes for file in process.memory_maps()}
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    for path in filter(lambda path: path.startswith("/dev/shm/weir_"), mapped):
        Path(path).unlink(missing_ok=True)
    wait_for(lambda: not is_open(httpx.URL(replica.url).port), seconds=60)


# Last, since it leaves one replica dead.
def test_a_killed_replica_fails_only_its_own_streams(gpt, replicas):
    homes = {number: chat(gpt, None, [task(number)])[0] for number in range(8)}
    assert set(homes.values()) == BOTH

    with ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(lambda number: open_stream(gpt, task(number), 2500), homes))
        assert [home_of(stream) for stream in streams] == list(homes.values())
        endings = pool.map(read, streams)
        kill(replicas["replica1"])
        assert replicas["replica2"].metric("weir_running_sequences") > 0
        # At once, so before two health checks have failed.
        assert {chat(gpt, None, [task(number)])[0] for number in homes} == {"replica2"}

        for home, ending in zip(homes.values(), endings, strict=True):
            assert isinstance(ending, Exception) if home == "replica1" else ending == "length"
