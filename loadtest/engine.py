"""The mock of vLLM, in a process that the soak can kill. Its next token depends on the context alone."""

import signal
import zlib
from collections import deque

import numpy as np
import typer

from harness.fake_vllm import Logits, fake_vllm, plain_tokenizer

# Each is an order of preference among the tokens. A checksum of the context picks one.
_RANKINGS = 251
_SECONDS_A_TOKEN = 0.001


def main(folder: str, port: int) -> None:
    chance, size = np.random.default_rng(0), plain_tokenizer(folder).get_vocab_size()
    ranks = np.array([chance.permutation(size) for _ in range(_RANKINGS)])
    # They span less than a ban's bias of 100.
    rows = -np.minimum(ranks, 20 + ranks / size)

    def model(context: list[int]) -> Logits:
        row: Logits = rows[zlib.crc32(np.array(context, np.int32).tobytes()) % _RANKINGS]
        return row

    with fake_vllm(
        **{"name": folder, "source": folder, "tokenizer_name": folder},
        **{"model": model, "greedy": True, "seconds_a_token": _SECONDS_A_TOKEN},
        port=port,
        requests=deque(maxlen=0),
    ):
        signal.pause()


if __name__ == "__main__":
    typer.run(main)
