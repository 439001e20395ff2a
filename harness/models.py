"""A model small enough to cost nothing, and tokenizers for it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)
from transformers.utils.logging import disable_progress_bar

from harness import REAL_MODEL

_TINY = {
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8192},
    # With the usual small weights, output hardly depends on the context, so a wrong KV block would go unseen.
    "initializer_range": 0.3,
}
# Smaller still, for measuring all that is not the model.
ONE_LAYER = {
    **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    **{"num_attention_heads": 1, "max_position_embeddings": 2048},
}
_IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SEEING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_model(folder: Path, tokenizer: Any = None, **changes: Any) -> Path:
    """Random weights, with a real model's tokenizer and template unless another is given."""
    if tokenizer is None:
        tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = LlamaConfig.from_dict({"vocab_size": len(tokenizer), **tokens, **_TINY, **changes})
    disable_progress_bar()
    torch.manual_seed(0)
    model: Any = LlamaForCausalLM(config)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def add_tiny_tower(source: Path, folder: Path) -> Path:
    """Saves a model of the shape of the one in `source`, which also sees an image, as four tokens."""
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(source, chat_template=_SEEING_TEMPLATE)
    tokenizer.add_tokens(_IMAGE_TOKENS, special_tokens=True)
    text = LlamaConfig.from_pretrained(source, vocab_size=len(tokenizer)).to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "idefics3",
        text_config=text,
        vision_config=tower | {"image_size": 16, "patch_size": 4},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    pixels = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}}
    pixels_kind = {"image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels | pixels_kind))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    return folder


def small_tokenizer(texts: Iterable[str], size: int, like: str = REAL_MODEL) -> Any:
    """One that is trained on `texts`, with the template and special tokens of the model `like`."""
    # As its file has it, SmolLM2's splits numbers into digits, and AutoTokenizer's does not. Each new number
    # would be a word in the cache of the tokenizers library, which looks like a leak until it is full.
    whole = PreTrainedTokenizerFast.from_pretrained(like)
    return whole.train_new_from_iterator(texts, size, show_progress=False)


def byte_tokenizer(before: Iterable[str] = (), after: Iterable[str] = ()) -> Tokenizer:
    """It has no merges, so each byte of a text is a token. `before` and `after` are its other tokens."""
    pieces = [*before, *sorted(pre_tokenizers.ByteLevel.alphabet()), *after]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def made_up_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """One of any size that needs no download. Token 0 ends a turn."""
    backend = byte_tokenizer(["<end>"], (f"w{number}" for number in range(size - 257)))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
