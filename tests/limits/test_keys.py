import os
import subprocess
import sys

import anthropic
import httpx
import openai
import pytest

from harness.servers import free_ports, wait_for
from tests.limits.asking import CHAT, KEYS, MESSAGES, ROUTES, body, refusal

WRONG = "sk-wrong-77aa"


@pytest.mark.parametrize("key", KEYS)
def test_each_key_works_with_both_sdks(strict, key):
    with openai.OpenAI(base_url=f"{strict.url}/v1", api_key=key) as client:
        assert client.chat.completions.create(**body(CHAT)).usage.completion_tokens == 1
    for given in ({"api_key": key}, {"auth_token": key}):
        with anthropic.Anthropic(base_url=strict.url, **given) as client:
            assert client.messages.create(**body(MESSAGES)).usage.output_tokens == 1


def test_a_wrong_key_raises_each_sdks_own_error_and_no_key_is_logged(strict):
    with (
        openai.OpenAI(base_url=f"{strict.url}/v1", api_key=WRONG) as client,
        pytest.raises(openai.AuthenticationError),
    ):
        client.chat.completions.create(**body(CHAT))
    with (
        anthropic.Anthropic(base_url=strict.url, api_key=WRONG) as client,
        pytest.raises(anthropic.AuthenticationError),
    ):
        client.messages.create(**body(MESSAGES), extra_headers={"x-request-id": "wrong-key"})
    wait_for(lambda: "'wrong-key'" in strict.log)
    assert not [key for key in (*KEYS, WRONG) if key in strict.log]


def test_only_health_is_open(strict):
    near_misses = [
        {},
        {"x-api-key": ""},
        {"x-api-key": KEYS[0][:-1]},
        {"x-api-key": ",".join(KEYS)},
        {"x-api-key": "clé".encode()},
        {"authorization": "Bearer"},
        {"authorization": f"Basic {KEYS[0]}"},
    ]
    with httpx.Client(base_url=strict.url, timeout=60) as client:
        for headers in near_misses:
            for route in (*ROUTES, f"{MESSAGES}/count_tokens", "/tokenize", "/health/../v1/none"):
                assert "API key" in refusal(client.post(route, json=body(route), headers=headers), 401)
            assert "API key" in refusal(client.get("/v1/models", headers=headers), 401)
        assert client.get("/health").status_code == 200


def test_the_shim_alone_takes_its_keys_from_the_environment(strict):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "weir", "shim", "--triton", strict.grpc, "--port", str(port)]

    def status(key):
        try:
            return client.get("/v1/models", headers={"authorization": f"bearer {key}"}).status_code
        except httpx.TransportError:
            return None

    with (
        subprocess.Popen(command, env=os.environ | {"WEIR_API_KEY": "one, two\r\n"}) as shim,
        httpx.Client(base_url=f"http://127.0.0.1:{port}") as client,
    ):
        try:
            wait_for(lambda: status("one") == 200, seconds=90, every=0.1)
            assert (status("two"), status(KEYS[0])) == (200, 401)
        finally:
            shim.terminate()


@pytest.mark.parametrize(
    ("arguments", "variable", "cause"),
    [
        (["shim", "--api-key", ""], "", "api_key"),
        (["serve", "--model", "none"], f"{WRONG},", "api_key"),
        (["shim", "--keys", ""], "", "keys: the file cannot be read"),
        (["serve", "--model", "none", "--keys", WRONG], "", "keys: the file cannot be read"),
    ],
)
def test_an_empty_key_or_a_missing_file_stops_the_start(arguments, variable, cause):
    command = [sys.executable, "-m", "weir", *arguments, "--port", str(free_ports(1)[0])]
    done = subprocess.run(
        command, env=os.environ | {"WEIR_API_KEY": variable}, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 1
    assert cause in done.stderr
    assert WRONG not in done.stderr
