"""SmolVLM on real Triton, beside transformers."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from harness.servers import SMALL, start_server, wait_for
from tests.images.host import image_host
from tests.images.support import called, data_url, encoded, image, png, saved, text, user
from weir import Client
from weir_offline.replaying import Replayer
from weir_protocol.dump import read_numbered
from weir_protocol.settings import read_settings

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, TOKENS = "What colour is the circle?", 8
DRAWING = Image.new("RGB", (200, 90), "white")
ImageDraw.Draw(DRAWING).ellipse((20, 10, 90, 80), "blue")
FILE = saved(DRAWING)


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(data)}}


def input_image(data):
    return {"type": "input_image", "image_url": data_url(data)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model, with the drawing cut into 3 tiles and not 9."""
    folder = tmp_path_factory.mktemp("smolvlm")
    for file in Path(
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    ).iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(
                json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 1024}})
            )
        else:
            (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def host():
    with image_host() as host:
        yield host


@pytest.fixture(scope="module")
def weir(folder, host):
    flags = [
        "--dump",
        folder / "dump.jsonl",
        "--set",
        f"image_hosts={host.host}",
        "--set",
        "max_image_fetch_s=200",
    ]
    with start_server("--model", folder, *flags, *SMALL) as server:
        yield server


@pytest.fixture(scope="module")
def http(weir):
    with httpx.Client(base_url=weir.url, timeout=300) as client:
        yield client


@pytest.fixture(scope="module")
def expected(folder):
    """transformers' prompt, its greedy tokens, and their text."""
    processor = AutoProcessor.from_pretrained(folder)
    inputs = processor.apply_chat_template(
        [user({"type": "image", "image": DRAWING}, text(QUESTION))],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    prompt = inputs["input_ids"][0].tolist()
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, len(prompt) :].tolist()
    return prompt, tokens, processor.decode(tokens, skip_special_tokens=True).strip()


def test_every_api_gives_transformers_answer_and_prompt_length(weir, http, expected):
    prompt, tokens, answer = expected
    assert "blue" in answer.lower()
    oai = openai.OpenAI(base_url=f"{weir.url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=weir.url, api_key="none", max_retries=0)
    messages, blocks = [user(image(FILE), text(QUESTION))], [user(block(FILE), text(QUESTION))]
    assert http.post("/tokenize", json={"messages": messages}).json()["tokens"] == prompt
    assert claude.messages.count_tokens(model=weir.model, messages=blocks).input_tokens == len(prompt)

    greedy = {"model": weir.model, "extra_body": {"temperature": 0, "return_token_ids": True}}
    chat = oai.chat.completions.create(messages=messages, max_tokens=TOKENS, **greedy)
    assert (chat.usage.prompt_tokens, chat.choices[0].token_ids) == (len(prompt), tokens)

    items = [user(input_image(FILE), {"type": "input_text", "text": QUESTION})]
    response = oai.responses.create(input=items, max_output_tokens=TOKENS, **greedy)
    assert (response.usage.input_tokens, response.output_text.strip()) == (len(prompt), answer)

    message = claude.messages.create(messages=blocks, max_tokens=TOKENS, **greedy)
    length = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert (length, message.content[0].text.strip()) == (len(prompt), answer)

    with Client(weir.grpc) as client:
        [reply] = client.complete(messages, {"max_tokens": TOKENS, "temperature": 0})
    assert (reply.usage.prompt_tokens, reply.content.strip()) == (len(prompt), answer)

    results, tensor = queue.SimpleQueue(), np.array([json.dumps(messages)], object)
    with triton.InferenceServerClient(weir.grpc) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        inputs = [triton.InferInput("messages", [1], "BYTES").set_data_from_numpy(tensor)]
        client.async_stream_infer("chat", inputs, parameters={"max_tokens": TOKENS, "temperature": 0})
        assert results.get(timeout=300).as_numpy("text_output")[0].decode().strip() == answer


def with_results(data):
    """For each API, a conversation with this file in a result."""
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("Screen:"), block(data)]}
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": [text("Screen:"), input_image(data)]}
    return {
        "/v1/chat/completions": {"messages": called([text("Screen:"), image(data)])},
        "/v1/responses": {"input": [user(text("Look.")), call, output], "max_output_tokens": 1},
        "/v1/messages": {
            "messages": [user(text("Look.")), {"role": "assistant", "content": [use]}, user(result)]
        },
    }


@pytest.mark.parametrize("path", with_results(FILE))
def test_an_image_in_a_result_is_seen_and_a_broken_one_is_left_out(http, folder, path):
    for data, tiles in (FILE, 3), (FILE[:200], 0):
        reply = http.post(path, json=with_results(data)[path] | {"max_tokens": 1})
        assert reply.status_code == 200, reply.text
        assert ("input_left_out" in reply.text) == (not tiles)
        usage = reply.json()["usage"]
        length = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        assert length // (3 * 64) == tiles // 3


def test_a_broken_image_gets_a_400_with_the_apis_own_path(http):
    result = {"type": "tool_result", "tool_use_id": "c", "content": "Done."}
    thought = {"type": "reasoning", "summary": []}
    for path, body, field in [
        ("/v1/chat/completions", {"messages": [user(text("a"), image(b"x"))]}, "messages[0].content[1]"),
        (
            "/v1/responses",
            {"instructions": "a", "input": [thought, user(input_image(b"x"))]},
            "input[1].content[0]",
        ),
        (
            "/v1/messages",
            {"system": "a", "messages": [user(result, text("a"), block(b"x"))]},
            "messages[0].content[2]",
        ),
        (
            "/v1/messages/count_tokens",
            {"system": "a", "messages": [user(block(b"x"))]},
            "messages[0].content[0]",
        ),
    ]:
        reply = http.post(path, json=body | {"max_tokens": 1})
        assert reply.status_code == 400
        assert reply.json()["error"]["message"].startswith(f"{field}: the image is not a PNG")


def test_slow_fetches_hold_up_no_request_without_images(http, host):
    def count(*parts):
        return http.post("/tokenize", json={"messages": [user(*parts)]})

    assert count(image(f"{host.url}/a.png")).json()["tokens"] == count(image(png())).json()["tokens"]
    with ThreadPoolExecutor(8) as pool:
        slow = [pool.submit(count, image(f"{host.url}/slow")) for _ in range(8)]
        try:
            wait_for(lambda: host.asked.count("/slow") == 8)
            assert [count(text("word " * words)).status_code for words in (1, 20_000)] == [200, 200]
            assert not any(each.done() for each in slow)
        finally:
            host.released.set()


def test_a_dumped_request_with_images_replays_with_no_vision(http, folder):
    messages = [*called([image(FILE)]), user(image(FILE), text(QUESTION))]
    http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 3}).raise_for_status()

    def records():
        return [
            record
            for _, record in read_numbered(folder / "dump.jsonl", print)
            if record.request.messages == messages
        ]

    wait_for(records)
    [record] = records()
    reply = Replayer(read_settings({"model": str(folder)})).complete(record.replay_request())
    assert (reply.content, reply.interventions) == (record.reply.content, [])
