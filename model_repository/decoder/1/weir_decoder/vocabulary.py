"""The bytes that each token stands for."""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import Metaspace
from transformers.convert_slow_tokenizer import bytes_to_unicode

from weir_formats.dialects import DIALECT_MARKERS
from weir_formats.markers import any_of
from weir_protocol.errors import WeirError

_BYTE_OF_LETTER = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPACE = "▁"


def is_markup(text: str, markers: Iterable[str] = DIALECT_MARKERS) -> bool:
    """Whether a token is one of the markers or, like DeepSeek's `｜DSML｜`, a part of one."""
    return any(text in marker for marker in markers)


class Vocabulary:
    """Safe to share between threads. `size` is the width of the logits, and `markers` are the format's."""

    def __init__(
        self,
        tokenizer: Any,
        size: int,
        eos: Iterable[int],
        markers: Iterable[str] = (),
        turn_starts: Iterable[int] = (),
    ) -> None:
        backend = tokenizer.backend_tokenizer
        self.tokenizer = tokenizer
        self.size = size
        self._raw_eos = frozenset(token for token in (*eos, tokenizer.eos_token_id) if token in range(size))
        self.eos = self._raw_eos | {token for token in turn_starts if token in range(size)}
        if not self.eos:
            raise WeirError("names no end-of-sequence token in its tokenizer or its config", "model")
        self.main_eos: int = tokenizer.eos_token_id if tokenizer.eos_token_id in self.eos else min(self.eos)

        byte_level = b'"ByteLevel"' in (backend.decoder.__getstate__() if backend.decoder else b"")
        added = {token: entry for token, entry in backend.get_added_tokens_decoder().items() if token < size}
        self.spellings = [b""] * size
        for piece, token in backend.get_vocab().items():
            if token < size:
                self.spellings[token] = _piece_bytes(piece, byte_level, token in added)
        markers = DIALECT_MARKERS.union(markers)
        silent = self.eos | {
            t for t, entry in added.items() if entry.special and not is_markup(entry.content, markers)
        }
        # Control tokens, which add no text.
        self.silent = frozenset(silent)
        self._controls = {self.spellings[token]: token for token in silent}
        # What each token adds to the output.
        self.texts = [b"" if token in silent else data for token, data in enumerate(self.spellings)]

        # Later ids win, so a letter's own token is preferred to its byte-fallback twin.
        self._ids = {data: token for token, data in enumerate(self.texts) if data}
        self._added = {
            entry.content: t for t, entry in added.items() if self.texts[t] == entry.content.encode()
        }
        self._ids.update({text.encode(): token for text, token in self._added.items()})
        self._added_pattern = re.compile(f"({any_of(self._added)})")
        # The same model, shared, with nothing that alters text: no normalizer, dummy prefix or added token.
        self._plain = Tokenizer(backend.model)
        self._plain.pre_tokenizer = (
            backend.pre_tokenizer if byte_level else Metaspace(_SPACE, prepend_scheme="never", split=False)
        )

    def stops(self, raw: bool) -> frozenset[int]:
        """After a raw prompt, the model may go on to write another turn."""
        return self._raw_eos if raw else self.eos

    def tokens_of(self, text: str) -> list[int]:
        """The token that spells exactly this, even if it is a control token, or else `encode`'s."""
        token = self._controls.get(text.encode())
        return self.encode(text) if token is None else [token]

    def spelling(self, token: int) -> bytes:
        """Like `texts`, but control tokens are spelled out too."""
        return self.spellings[token]

    def single(self, text: str) -> int | None:
        """The token whose whole text this is."""
        return self._ids.get(text.encode())

    def encode(self, text: str) -> list[int]:
        """Text as the model would write it: markers become their tokens, and control tokens stay text."""
        ids: list[int] = []
        for index, part in enumerate(self._added_pattern.split(text)):
            ids += [self._added[part]] if index % 2 else self.encode_plain(part)
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """Ordinary tokens that spell exactly this text, less any byte that the vocabulary lacks."""
        data, texts, size = text.encode(), self.texts, self.size
        ids: list[int] = self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if b"".join([texts[token] for token in ids if token < size]) == data:
            return ids
        # Something here does not survive the tokenizer, such as a typed `▁`. Close in on it.
        if middle := len(text) // 2:
            return self.encode_plain(text[:middle]) + self.encode_plain(text[middle:])
        return [self._ids[byte] for value in data if (byte := bytes([value])) in self._ids]


def _piece_bytes(piece: str, byte_level: bool, added: bool) -> bytes:
    if byte_level:
        if added or not all(ord(letter) in _BYTE_OF_LETTER for letter in piece):
            return piece.encode()
        return piece.translate(_BYTE_OF_LETTER).encode("latin-1")
    if match := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(match[1])
    return piece.replace(_SPACE, " ").encode()
