"""One step's logits on their way through the sampler and the rules."""

import math
from functools import cached_property

import torch
from msgspec import Struct
from msgspec.structs import replace

from weir_decoder.engine.logits import Row
from weir_decoder.engine.sampling import Sample, Samples
from weir_decoder.engine.scheduler import Chunk
from weir_decoder.rules.mask import Mask
from weir_protocol.errors import WeirError


class Verdict(Struct, frozen=True, gc=False):
    """What the rules made of a chunk's samples."""

    # How many of the sequence's cached tokens are still right.
    standing: int
    taken: int = 0
    accepted: int = 0
    # The sequence grew by its first sample and nothing else.
    plain: bool = False


def rows_of(chunk: Chunk) -> list[Row]:
    """A row for each place that the chunk predicts."""
    sequence, sampling = chunk.sequence, chunk.sequence.sampling
    rows = []
    if sequence.unscored:
        for token in sequence.tokens[chunk.predicted.start : chunk.end + (not chunk.final)]:
            rows.append(Row(sequence, Mask(forced=token), [], sampling.prompt_logprobs))
    if chunk.final:
        top = 0 if sampling.logprobs is None and sequence.turn.needs_probability else sampling.logprobs
        mask = Mask(forced=0) if sequence.prompt_only else sequence.turn.mask()
        rows.append(Row(sequence, mask, [], top))
        # A draft's masks are not known yet, so the first row's bans stand in.
        for count in range(len(chunk.draft)):
            rows.append(Row(sequence, Mask(banned=mask.banned), chunk.draft[: count + 1], top))
    return rows


class Flight:
    def __init__(self, logits: torch.Tensor, parts: list[tuple[Chunk, list[Row]]]) -> None:
        self._rows = [row for _, rows in parts for row in rows]
        self.drafted = any(chunk.draft for chunk, _ in parts)
        # On a CPU a draft's row can be sampled again under its real mask. On a device that is a second sync.
        self._logits = logits if self.drafted and not logits.is_cuda else None
        self._samples = Samples(logits, self._rows, keep=self._logits is not None)
        self.tokens = self._samples.tokens
        self.chunks: list[tuple[Chunk, range]] = []
        start = 0
        for chunk, rows in parts:
            self.chunks.append((chunk, range(start, start + len(rows))))
            start += len(rows)

    @cached_property
    def _read(self) -> list[Sample]:
        return self._samples.read()

    def judge(self, chunk: Chunk, rows: range) -> Verdict:
        """Pass the chunk's samples through the rules one by one, while they follow its draft."""
        sequence = chunk.sequence
        first = rows.stop - (len(chunk.draft) + 1 if chunk.final else 0)
        for index in range(rows.start, first):
            scored = _checked(self._read[index])
            sequence.score_prompt(scored.token, scored.score)
        if not chunk.final or sequence.prompt_only:
            return Verdict(chunk.end)
        sample: Sample | None = self._read[first]
        taken = 0
        while sample is not None and not sequence.halted:
            token, length = _checked(sample).token, chunk.end + taken
            standing = sequence.take(token, math.exp(sample.score[0]), sample.score)
            plain = standing == length == len(sequence.tokens) - 1 and sequence.tokens[-1] == token
            if taken == len(chunk.draft) or chunk.draft[taken] != token or not plain or sequence.turn.ending:
                return Verdict(standing, taken + 1, taken, plain)
            taken += 1
            sample = self._under(sequence.turn.mask(), first + taken)
        return Verdict(chunk.end + taken, taken, taken)

    def _under(self, mask: Mask, index: int) -> Sample | None:
        """A draft row's sample under the mask that turned out to apply, if it can be had."""
        row, sample = self._rows[index], self._read[index]
        if mask.forced is not None:
            if row.top is None or mask.forced == sample.token:
                return replace(sample, token=mask.forced)
        elif mask.allowed is None and mask.banned == row.mask.banned:
            return sample
        if self._logits is None:
            return None
        # The sequence has taken the draft's earlier tokens by now.
        return Samples(self._logits[index : index + 1], [replace(row, mask=mask, after=[])]).read()[0]


def _checked(sample: Sample) -> Sample:
    if not sample.valid:
        raise WeirError("the model's logits are not finite, or no token is allowed", code="server_error")
    return sample
