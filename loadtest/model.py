"""Saves the soak's model: one tiny layer, and a tokenizer that needs few tokens for the soak's own words."""

import json

import torch
import typer
from transformers import AutoModelForCausalLM, LlamaConfig, TokenizersBackend

from loadtest.cases import Cases
from weir import Delta

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VOCABULARY = 512


def main(folder: str) -> None:
    cases = map(Cases([[Delta()]]).__getitem__, range(300))
    texts = (json.dumps([case.messages, case.options], ensure_ascii=False)[:1000] for case in cases)
    # As its file has it, this one splits numbers into digits. Otherwise each request's number would be a new
    # word in the cache of the tokenizers library, which looks like a leak until it is full.
    tokenizer = TokenizersBackend.from_pretrained(_TOKENIZER)
    small = tokenizer.train_new_from_iterator(texts, _VOCABULARY, show_progress=False)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    # With the default small weights, output hardly depends on the context, so a wrong KV block would go
    # unseen.
    fields = {"vocab_size": len(small), "eos_token_id": small.eos_token_id, "initializer_range": 0.4}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(LlamaConfig.from_dict(sizes | fields)).save_pretrained(folder)
    small.save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
