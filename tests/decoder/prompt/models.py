"""Prompters on real tokenizers, each loaded once."""

import tempfile
from functools import cache
from pathlib import Path

from weir_decoder.prompt.builder import PromptBuilder
from weir_decoder.prompt.tokenizer import load_tokenizer
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

SMOL2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"
SIZES = {SMOL2: 49152, SMOL3: 128256}


@cache
def prompter(model):
    return PromptBuilder(read_settings({"model": model}), load_tokenizer(model), SIZES[model], [])


def chat(through, messages, **options):
    return through.build(Request(messages=messages, options=read_options(options)))


@cache
def _small_tokenizer():
    """A SentencePiece-style tokenizer, as Llama 2 has: `▁` for a space, a dummy prefix and byte fallback."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors
    from transformers import PreTrainedTokenizerFast

    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁theaé", *("".join(pair) for pair in merges)]
    ids = {piece: token for token, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>", "｜DSML｜"])
    backend.add_tokens(["<｜Speaker｜>"])
    folder = tempfile.TemporaryDirectory()
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder.name)
    return folder


def small_prompter(template=None, **settings):
    """On the small tokenizer, which has no template of its own. `template` is a file's text or bytes."""
    folder = Path(_small_tokenizer().name)
    if template is not None:
        path = folder / "given.jinja"
        path.write_bytes(template.encode() if isinstance(template, str) else template)
        settings["chat_template"] = str(path)
    return PromptBuilder(
        read_settings({"model": str(folder), **settings}), load_tokenizer(str(folder)), 288, []
    )
