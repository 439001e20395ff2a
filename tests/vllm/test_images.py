"""Images on real vLLM, against its own chat route."""

import pytest

from harness import vllm_server
from harness.servers import start_server
from tests.images.support import called, image, text, user
from tests.images.test_server import FILE, MODEL, QUESTION
from tests.vllm.asking import client, done

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

# The drawing is cut into 3 tiles and not 9.
FLAGS = ["--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}', "--limit-mm-per-prompt", '{"image": 2}']
ASKED = [user(image(FILE), text(QUESTION))]


@pytest.fixture(scope="module")
def engine():
    with vllm_server.launch(MODEL, ["--enable-scale-out", *FLAGS]) as engine:
        engine.wait_until_ready()
        yield engine


@pytest.fixture(scope="module")
def weir(engine):
    with start_server("--model", MODEL, "--engine-url", engine.url, "--set", "max_images=2") as server:
        yield server


def chat(server, messages, **fields):
    body = {"temperature": 0, "max_tokens": 30, "return_token_ids": True} | fields
    return client(server).chat.completions.create(model=MODEL, messages=messages, extra_body=body)


def test_the_tokens_and_the_prompts_length_are_vllms_own(weir, engine):
    ours, theirs = (chat(server, ASKED) for server in (weir, engine))
    assert ours.choices[0].token_ids == theirs.choices[0].token_ids
    assert ours.usage.prompt_tokens == theirs.usage.prompt_tokens
    assert "blue" in ours.choices[0].message.content.lower()


def test_the_model_still_sees_the_image_after_a_resubmit(weir):
    [choice] = chat(weir, ASKED, structured_outputs={"regex": "Colour: (red|green|blue)"}).choices
    assert done(choice, "resubmit")
    assert choice.message.content == "Colour: blue"


def test_an_image_in_a_result_is_sent(weir):
    reply = chat(weir, called([text("Screen:"), image(FILE)]), max_tokens=1)
    assert reply.usage.prompt_tokens > 3 * 64
    assert reply.choices[0].interventions == []
