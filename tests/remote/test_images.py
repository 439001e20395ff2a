import json
import shutil

import pytest
from PIL import Image

from harness.fake_vllm import encode, logits, tokenizer
from tests.decoder.prompt.models import SMOL2
from tests.formats.models import folder_for
from tests.images.support import (
    PLACEHOLDER,
    TEMPLATES,
    called,
    data_url,
    image,
    png,
    request,
    saved,
    text,
    user,
)
from tests.remote.offline import resubmits
from weir_decoder.images.picture import Picture
from weir_decoder.images.sources import _inline_data
from weir_protocol.errors import WeirError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shutil.copytree(folder_for(TEMPLATES["images in results"], SMOL2), folder, dirs_exist_ok=True)
    token = tokenizer(str(folder)).convert_tokens_to_ids(PLACEHOLDER)
    (folder / "config.json").write_text(json.dumps({"vision_config": {}, "image_token_id": token}))
    return str(folder)


@pytest.fixture
def engine(new_engine, folder):
    """As in Qwen3-VL, an image's placeholder is repeated: here once for each pixel of its width."""

    def tokenize(messages):
        prompt = tokenizer(folder).apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        if url := messages[0]["content"][0].get("image_url", {}).get("url"):
            engine.measured.append(picture := Picture(_inline_data(url)))
            prompt = prompt.replace(PLACEHOLDER, PLACEHOLDER * picture.image.width)
        return tokenizer(folder).encode(prompt, add_special_tokens=False)

    engine = new_engine(name=folder, tokenizer_name=folder, scale_out=True, tokenize=tokenize, measured=[])
    return engine


@pytest.fixture
def weir(connect, engine, folder):
    return connect(engine, model=folder)


def ask(weir, *messages, **options):
    header, generations = weir.decoder.prepare(
        request(*messages, **{"temperature": 0, "max_tokens": 2} | options), ""
    )
    [choice] = weir.pipeline.add(header, generations)
    weir.pipeline.run()
    return choice


def test_images_go_beside_the_token_ids_and_count_as_the_engine_expands_them(weir, engine, folder):
    messages = [*called([image(5)]), user(image(3), text(f"Is {PLACEHOLDER} the same?"))]
    for _ in range(2):
        reply = ask(weir, *messages).reply
    sent = engine.requests[-1]
    assert [part["url"] for part in sent["content_parts"]] == [data_url(png(width)) for width in (5, 3)]
    assert tokenizer(folder).decode(sent["token_ids"]) == weir.decoder.tokenize(request(*messages)).prompt
    assert sent["token_ids"].count(tokenizer(folder).convert_tokens_to_ids(PLACEHOLDER)) == 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(sent["token_ids"]) + 4 + 2, 2)
    assert len(engine.measured) == 2


def test_a_resubmit_has_the_images_too_and_logprobs_come_back(weir, engine):
    engine.model = lambda _: logits({"a": 0.6, "b": 0.3, "c": 0.1})
    engine.faults.append((1, None))
    choice = ask(weir, user(image(3)), logprobs=True, top_logprobs=2)
    assert (choice.reply.content, resubmits(choice)) == ("aa", [(1, "engine_lost")])
    assert engine.requests[-1]["content_parts"] == engine.requests[0]["content_parts"]
    assert [[each.id for each in one.top] for one in choice.reply.logprobs] == [encode("a") + encode("b")] * 2


def test_a_16_bit_image_is_sent_in_8_bits(weir, engine):
    ask(weir, user(image(saved(Image.new("I;16", (2, 2), 100 * 257)))))
    [picture] = engine.measured
    assert not picture.sixteen_bit_grey
    assert picture.image.getpixel((0, 0)) == (100, 100, 100)


def test_without_the_flag_a_users_image_is_refused_with_its_name_and_a_result_is_left_out(weir, engine):
    engine.scale_out = False
    with pytest.raises(WeirError, match=r"^messages\[0\].content\[0\]: .*--enable-scale-out"):
        ask(weir, user(image(3)))
    reply = ask(weir, *called([image(3)])).reply
    assert [(each.name, each.detail) for each in reply.interventions] == [("input_left_out", "image")]


def test_an_image_that_a_healthy_engine_fails_on_is_refused_or_left_out(weir, engine):
    usual = engine.tokenize
    engine.tokenize = lambda messages: 1 / 0 if len(messages[0]["content"]) > 1 else usual(messages)
    with pytest.raises(WeirError, match=r"^messages\[0\].content\[0\]: the engine fails on the image"):
        ask(weir, user(image(3)))
    reply = ask(weir, *called([image(3)])).reply
    assert [(each.name, each.detail) for each in reply.interventions] == [("input_left_out", "image")]


def test_an_engine_knows_an_image_by_another_name_for_each_salt(weir, engine):
    names = []
    for salt in "aba":
        ask(weir, user(image(4)), cache_salt=salt)
        names.append(engine.requests[-1]["content_parts"][0]["uuid"])
    assert names[0] == names[2] != names[1]
