"""Samples a batch of logits. On a GPU there is no host sync until the tokens are read."""

import math

import numpy as np
import torch
from msgspec import Struct

from weir_decoder.engine.logits import LogitsRow, adjust
from weir_decoder.engine.transfer import CopyToHost, upload
from weir_decoder.generation import Score
from weir_decoder.sampling_params import SamplingParams, uniforms

# On a CPU, sorting the vocabulary costs as much as a small model's step, so top-p tries this many first.
_FIRST_CANDIDATES = 128


class Sample(Struct, frozen=True, gc=False):
    token: int
    score: Score
    # False where the logits were NaN or the masks left nothing.
    valid: bool


class SampledBatch:
    """The sampled token of each row, copied to the host asynchronously."""

    def __init__(self, logits: torch.Tensor, rows: list[LogitsRow], keep: bool = False) -> None:
        """With `keep`, the caller's logits stay as they are."""
        self._rows = rows
        self._scored = [index for index, row in enumerate(rows) if row.top is not None]
        device = logits.device
        if self._scored:
            scored = upload(self._scored, np.int64, device)
            logprobs = logits[scored].log_softmax(-1)
        logits = logits.clone() if keep else logits.contiguous()
        adjust(logits, rows)
        self.tokens, peaks = _choose(logits, rows)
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


def _choose(logits: torch.Tensor, rows: list[LogitsRow]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token, and its highest logit."""
    device = logits.device
    # numpy's argmax is vectorized; torch's on a CPU is not.
    tokens = logits.argmax(-1) if logits.is_cuda else torch.from_numpy(logits.numpy().argmax(-1))
    peaks = logits.gather(1, tokens[:, None])[:, 0]
    drawn = [i for i, row in enumerate(rows) if row.mask.forced is None and row.sequence.sampling.temperature]
    if drawn:
        at = upload(drawn, np.int64, device)
        tokens.index_copy_(0, at, _draw(logits[at].sub_(peaks[at, None]), [rows[i] for i in drawn]))
    if forced := [(i, row.mask.forced) for i, row in enumerate(rows) if row.mask.forced is not None]:
        at, values = upload(forced, np.int64, device).T
        tokens.index_copy_(0, at, values)
    return tokens, peaks


def _draw(logits: torch.Tensor, rows: list[LogitsRow]) -> torch.Tensor:
    """Inverse-CDF sampling with each row's own random number. Each row's highest logit must be 0."""
    samplings = [row.sequence.sampling for row in rows]
    numbers = uniforms(
        [row.sequence.key for row in rows], [row.sequence.generation.draws + len(row.after) for row in rows]
    )
    device = logits.device
    temperatures = upload([each.temperature for each in samplings], np.float32, device)
    # Weights relative to the likeliest token's, which is what min-p compares with.
    weights = logits.div_(temperatures[:, None]).exp_().nan_to_num_(0.0)
    draw = _draw_on_gpu if logits.is_cuda else _draw_on_cpu
    return draw(weights, samplings, numbers.tolist())


def _draw_on_gpu(
    weights: torch.Tensor, samplings: list[SamplingParams], numbers: list[float]
) -> torch.Tensor:
    # Imported here, since a CPU may lack the Triton language.
    from weir_decoder.model.cuda.kernels.draw import draw

    size = weights.shape[1]
    limits = [
        (each.top_k if each.top_k < size else 0, each.top_p, each.min_p, number)
        for each, number in zip(samplings, numbers, strict=True)
    ]
    return draw(weights, upload(limits, np.float32, weights.device))


def _draw_on_cpu(
    weights: torch.Tensor, samplings: list[SamplingParams], numbers: list[float]
) -> torch.Tensor:
    min_ps = [each.min_p for each in samplings]
    floor, uniform = upload([min_ps, numbers], np.float32, weights.device)[..., None]
    limits = [(each.top_k, each.top_p) for each in samplings]
    if cut := [i for i, (top_k, top_p) in enumerate(limits) if top_k or top_p < 1]:
        at = upload(cut, np.int64, weights.device)
        floor[at] = torch.maximum(floor[at], _min_kept_weight(weights[at], [limits[i] for i in cut]))
    if cut or any(min_ps):
        weights *= weights >= floor
    totals = weights.cumsum(-1)
    chosen = torch.searchsorted(totals, uniform * totals[:, -1:], right=True)
    return chosen[:, 0].clamp_(max=weights.shape[1] - 1)


def _min_kept_weight(weights: torch.Tensor, limits: list[tuple[int, float]]) -> torch.Tensor:
    """For each row, the least weight that top-k, and then top-p among what that leaves, keep."""
    size = weights.shape[1]
    ks = [min(top_k or size, size) for top_k, _ in limits]
    last = upload(ks, np.int64, weights.device)[:, None] - 1
    top_p = upload([top_p for _, top_p in limits], np.float32, weights.device)[:, None]
    whole = weights.sum(-1, keepdim=True)
    count = min(max(ks), max(k if k < size else _FIRST_CANDIDATES for k in ks))
    while True:
        heaviest = weights.topk(count).values
        totals = heaviest.cumsum(-1)
        needed = top_p * torch.where(last < count, totals.gather(1, last.clamp(max=count - 1)), whole)
        if count == max(ks) or bool((totals[:, -1:] >= needed).all()):
            return heaviest.gather(1, torch.minimum(torch.searchsorted(totals, needed), last))
        count = min(count * 16, max(ks))
