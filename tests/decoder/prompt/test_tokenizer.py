import base64
import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import sentencepiece
from transformers.integrations.mistral import convert_tekken_tokenizer

from weir_decoder.prompt.tokenizer import load_tokenizer
from weir_protocol.errors import WeirError

CONTROLS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "<pad>"]
# mistral-common insists on these too.
CONTROLS += ["[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
CONTROLS += ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]", "[PREFIX]", "[SUFFIX]"]
RESERVED = 20
HI = RESERVED + 256
TEMPLATE = "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]"
CHAT = [{"role": "user", "content": "hi"}]


def write_tekken(folder, version="v7"):
    pieces = [bytes([value]) for value in range(256)] + [b"hi"]
    tekken = {
        "config": {
            "pattern": r"\s+|\S+",
            "num_vocab_tokens": len(pieces),
            "default_vocab_size": RESERVED + len(pieces),
            "default_num_special_tokens": RESERVED,
            "version": version,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(CONTROLS)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))


def write_config(folder, model_type="mistral"):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))


@pytest.mark.parametrize("config", [False, True])
def test_tekken_keeps_its_ids_and_control_tokens(tmp_path, config):
    write_tekken(tmp_path)
    if config:
        write_config(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path))
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    assert [added[token].content for token in range(len(CONTROLS))] == CONTROLS
    assert sorted(token for token, entry in added.items() if entry.special) == list(range(RESERVED))
    assert tokenizer.eos_token_id == 2
    assert tokenizer.backend_tokenizer.encode("[INST]hi").ids == [1, 3, HI]


@pytest.mark.parametrize(
    ("file", "text"),
    [("chat_template.jinja", TEMPLATE), ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE}))],
)
def test_a_shipped_template_is_used(tmp_path, file, text):
    write_tekken(tmp_path)
    (tmp_path / file).write_text(text)
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.chat_template == TEMPLATE
    assert tokenizer.apply_chat_template(CHAT)["input_ids"] == [1, 3, HI, 4]


def test_a_missing_template_is_generated_where_mistral_common_is_installed(tmp_path):
    write_tekken(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path))
    if find_spec("mistral_common"):
        assert tokenizer.apply_chat_template(CHAT)["input_ids"] == [1, 3, HI, 4]
    else:
        assert tokenizer.chat_template is None


def test_tekken_loads_when_no_template_can_be_generated(tmp_path):
    write_tekken(tmp_path, version="v999")
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.chat_template is None
    assert tokenizer.encode("hi") == [1, HI]


def test_tokenizer_json_wins_and_neither_truncates_nor_pads(tmp_path):
    write_tekken(tmp_path)
    write_config(tmp_path)
    saved = convert_tekken_tokenizer(str(tmp_path / "tekken.json"), TEMPLATE)
    saved.add_tokens(["extra"])
    saved.backend_tokenizer.enable_truncation(1)
    saved.backend_tokenizer.enable_padding(length=8)
    saved.save_pretrained(tmp_path)
    backend = load_tokenizer(str(tmp_path)).backend_tokenizer
    assert backend.encode("hiextra", add_special_tokens=False).ids == [HI, HI + 1]


def test_tekken_loads_without_torch(tmp_path):
    write_tekken(tmp_path)
    code = (
        "import sys; from weir_decoder.prompt.tokenizer import load_tokenizer;"
        "load_tokenizer(sys.argv[1]); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).strip() == "False"


@pytest.mark.parametrize("version", ["v3", "v7"])
def test_sentencepiece_keeps_its_ids_and_control_tokens(tmp_path, version):
    file = tmp_path / f"tokenizer.model.{version}"
    with file.open("wb") as writer:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["hi there, how is the weather"]),
            model_writer=writer,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            control_symbols=["[INST]", "[/INST]"],
        )
    text = "hi there é"
    expected = sentencepiece.SentencePieceProcessor(str(file)).encode(text)
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.backend_tokenizer.encode(f"[INST] {text}[/INST]").ids == [1, 3, *expected, 4]
    assert tokenizer.backend_tokenizer.get_added_tokens_decoder()[3].special
    assert tokenizer.eos_token_id == 2


def assert_refused(folder, cause):
    with pytest.raises(WeirError, match=cause) as raised:
        load_tokenizer(str(folder))
    assert raised.value.param == "model"
    assert str(folder) in raised.value.message
    assert "Name a folder or hub repo" in raised.value.message


@pytest.mark.parametrize("text", ["", "{", "{}", "[]"])
@pytest.mark.parametrize("file", ["tokenizer.json", "tekken.json", "tokenizer.model.v3"])
def test_a_corrupt_file_is_refused(tmp_path, file, text):
    (tmp_path / file).write_text(text)
    assert_refused(tmp_path, "cannot load the tokenizer|has no vocabulary")


def test_a_missing_or_empty_folder_is_refused(tmp_path):
    assert_refused(tmp_path / "missing", "is not a folder")
    assert_refused(tmp_path, "cannot load the tokenizer")


def test_a_config_without_a_vocabulary_is_refused(tmp_path):
    write_config(tmp_path, "qwen2")
    assert_refused(tmp_path, "has no vocabulary")
