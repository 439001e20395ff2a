from tokenizers import Tokenizer

from harness import REAL_MODEL
from weir_decoder.prompt.tokenizer import load_tokenizer
from weir_engine.files.checkpoint import find_file


def test_a_checkpoint_that_names_gpt2s_class_splits_text_as_its_own_file_says():
    text = "Steps:\n\n1. Add  42."
    stated = Tokenizer.from_file(find_file(REAL_MODEL, "tokenizer.json"))
    assert load_tokenizer(REAL_MODEL).encode(text) == stated.encode(text).ids
