"""llguidance's view of the vocabulary."""

from array import array
from collections.abc import Iterable
from functools import cache
from typing import cast

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from weir_decoder.vocabulary import Vocabulary

# llguidance never matches a token that starts with this byte, which is no part of UTF-8.
_NEVER = b"\xff"
_BYTES = [bytes([value]) for value in range(255)]


class _Table:
    """Token b is the byte b, so that any bytes can be fed. The model's tokens start at `Alphabet.FIRST`."""

    eos_token_id = len(_BYTES)
    bos_token_id = None

    def __init__(self, texts: list[bytes]) -> None:
        usable = [
            text if text and _NEVER not in text else _NEVER + b"%d" % at for at, text in enumerate(texts)
        ]
        self.tokens = [*_BYTES, _NEVER + b"end", *usable]

    def __call__(self, data: bytes) -> list[int]:
        return list(data)


def byte_tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Table([])), slices=[])


class Alphabet:
    FIRST = 256

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.size = vocabulary.size
        self.tokens = LLTokenizer(TokenizerWrapper(_Table(vocabulary.texts)))
        self.bytes_only = byte_tokenizer()
        self._texts = vocabulary.texts
        self._by_first_byte = [array("i") for _ in range(256)]
        for token, text in enumerate(vocabulary.texts):
            if text:
                self._by_first_byte[text[0]].append(token)
        # A bit for each byte that is a token by itself. Some vocabularies lack a few.
        self.writable = sum({1 << text[0] for text in vocabulary.texts if len(text) == 1})
        self.starting_with = cache(self._starting_with)

    def mask_of(self, tokens: Iterable[int]) -> NDArray[np.int32]:
        bits = np.zeros(-(-self.size // 32) * 32, dtype=np.bool_)
        bits[[token for token in tokens if token < self.size]] = True
        return cast(NDArray[np.int32], np.packbits(bits, bitorder="little").view(np.int32))

    def model_mask(self, bitmask: bytes) -> NDArray[np.int32]:
        """The part of an llguidance mask that covers the model's own tokens."""
        return np.frombuffer(bitmask, np.int32, -(-self.size // 32), self.FIRST // 8)

    def _starting_with(self, prefix: bytes) -> NDArray[np.int32]:
        return self.mask_of(t for t in self._by_first_byte[prefix[0]] if self._texts[t].startswith(prefix))
