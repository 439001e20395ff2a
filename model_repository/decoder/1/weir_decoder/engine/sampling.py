"""Samples a batch of logits. On a GPU there is no host sync until the tokens are read."""

import math

import numpy as np
import torch
from msgspec import Struct

from weir_decoder.engine.logits import LogitsRow, adjust
from weir_decoder.generation import Score
from weir_decoder.model.runner import Runner
from weir_decoder.model.transfer import CopyToHost, upload
from weir_decoder.sampling_params import uniforms


class Sample(Struct, frozen=True, gc=False):
    token: int
    score: Score
    # False where the logits were NaN or the masks left nothing.
    valid: bool


class SampledBatch:
    """The sampled token of each row, copied to the host asynchronously."""

    def __init__(self, runner: Runner, logits: torch.Tensor, rows: list[LogitsRow]) -> None:
        """It may overwrite `logits`."""
        self._rows = rows
        self._scored = [index for index, row in enumerate(rows) if row.top is not None]
        device = logits.device
        if self._scored:
            scored = upload(self._scored, np.int64, device)
            logprobs = logits[scored].log_softmax(-1)
        logits = logits.contiguous()
        adjust(logits, rows)
        self.tokens, peaks = _choose(runner, logits, rows)
        results = [self.tokens, peaks]
        if self._scored:
            most = min(max(row.top or 0 for row in rows), logits.shape[1])
            results += [logprobs.gather(1, self.tokens[scored, None])[:, 0], *logprobs.topk(most)]
        self._download = CopyToHost(results)

    def read(self) -> list[Sample]:
        tokens, peaks, *scoring = (tensor.tolist() for tensor in self._download.wait())
        scores: list[Score] = [(0.0, [])] * len(tokens)
        for index, logprob, values, ids in zip(self._scored, *scoring, strict=True):
            scores[index] = logprob, list(zip(ids, values, strict=True))[: self._rows[index].top]
        return list(map(Sample, tokens, scores, map(math.isfinite, peaks)))


def _choose(runner: Runner, logits: torch.Tensor, rows: list[LogitsRow]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token, and its highest logit."""
    device = logits.device
    # numpy's argmax is vectorized; torch's on a CPU is not.
    tokens = logits.argmax(-1) if logits.is_cuda else torch.from_numpy(logits.numpy().argmax(-1))
    peaks = logits.gather(1, tokens[:, None])[:, 0]
    drawn = [i for i, row in enumerate(rows) if row.mask.forced is None and row.sequence.sampling.temperature]
    if len(drawn) == len(rows):
        return _draw(runner, logits, peaks, rows), peaks
    if drawn:
        at = upload(drawn, np.int64, device)
        tokens.index_copy_(0, at, _draw(runner, logits[at], peaks[at], [rows[i] for i in drawn]))
    if forced := {i: row.mask.forced for i, row in enumerate(rows) if row.mask.forced is not None}:
        at, values = upload([list(forced), list(forced.values())], np.int64, device)
        tokens.index_copy_(0, at, values)
    return tokens, peaks


def _draw(runner: Runner, logits: torch.Tensor, peaks: torch.Tensor, rows: list[LogitsRow]) -> torch.Tensor:
    """Inverse-CDF sampling with each row's own random number."""
    limits = np.frombuffer(bytearray().join([row.sequence.limits for row in rows]), np.float32)
    numbers = uniforms(
        [row.sequence.key for row in rows], [row.sequence.generation.draws + len(row.after) for row in rows]
    )
    return runner.draw(logits, peaks, limits.reshape(len(rows), -1), numbers)
