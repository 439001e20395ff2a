"""How one choice is sampled."""

import hashlib
import secrets
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from weir_protocol.options import Options

# A token's logprob, then the likeliest tokens with theirs.
Score = tuple[float, list[tuple[int, float]]]
# Below this, dividing by the temperature overflows and the draw is the argmax anyway.
_GREEDY_BELOW = 1e-5
_UNSET = Options()


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # The tokens that the checkpoint bans. `logit_bias` has them too, so only a remote engine needs this.
    suppressed: frozenset[int] = frozenset()
    seed: int = 0
    # The request gave the seed.
    seeded: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @classmethod
    def of(cls, options: Options, defaults: Mapping[str, Any]) -> Self:
        """The request's values, and where it is silent those of the model's generation config."""

        def chosen(name: str, neutral: float) -> Any:
            asked = getattr(options, name)
            return defaults.get(name, neutral) if asked == getattr(_UNSET, name) else asked

        greedy = options.temperature is None and defaults.get("do_sample") is False
        temperature = 0.0 if greedy else chosen("temperature", 1.0)
        return cls(
            temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
            top_k=max(chosen("top_k", 0), 0),
            top_p=chosen("top_p", 1.0),
            min_p=chosen("min_p", 0.0),
            presence_penalty=chosen("presence_penalty", 0.0),
            frequency_penalty=chosen("frequency_penalty", 0.0),
            repetition_penalty=chosen("repetition_penalty", 1.0),
            logit_bias=options.logit_bias,
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            seeded=options.seed is not None,
            logprobs=options.logprobs,
            prompt_logprobs=options.prompt_logprobs,
        )

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def limits(self) -> bytes:
        """A row of what `Runner.draw` takes. Any top-k above a vocabulary's size is the same."""
        return struct.pack("4f", self.temperature, min(self.top_k, 2**24), self.top_p, self.min_p)

    def key(self, choice: int) -> int:
        """Where a choice's random numbers start. Neighbouring seeds start far apart."""
        return int.from_bytes(hashlib.blake2b(struct.pack("<2q", self.seed, choice), digest_size=8).digest())


def uniforms(keys: list[int], draws: list[int]) -> NDArray[np.float32]:
    """SplitMix64's output number `draw` from each key, in [0, 1). No batch or draft changes it."""
    state = np.array(keys, np.uint64) + np.array(draws, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    # 24 bits, so that it stays below 1 as a float32.
    return (state >> np.uint64(40)).astype(np.float32) / np.float32(2**24)
