"""Penalties, biases and masks, each applied to a whole batch of logits at once."""

import numpy as np
import torch
from msgspec import Struct

from weir_engine.mask import Mask
from weir_engine.scheduling.sequence import Sequence
from weir_engine.transfer import upload


class LogitsRow(Struct, frozen=True, gc=False):
    """What one row of logits predicts."""

    sequence: Sequence
    mask: Mask
    # The drafted tokens between the sequence's last one and this row.
    after: list[int]
    # How many top logprobs to return beside the token's own. None means no logprobs.
    top: int | None


def adjust(logits: torch.Tensor, rows: list[LogitsRow]) -> None:
    """Change `logits` in place. A forced row is left alone, since nothing is drawn from it."""
    free = [(index, row) for index, row in enumerate(rows) if row.mask.forced is None]
    _penalize(logits, free)
    _bias(logits, free)
    _constrain(logits, [(index, row.mask.allowed) for index, row in free if row.mask.allowed is not None])


def _penalize(logits: torch.Tensor, rows: list[tuple[int, LogitsRow]]) -> None:
    """The repetition penalty also counts the prompt, as in transformers.

    The other two do not, as at OpenAI.
    """
    places, factors, amounts = [], [], []
    for index, row in rows:
        if token_counts := row.sequence.token_counts:
            (seen, counts), sampling = token_counts.after(row.after), row.sequence.sampling
            places.append(index * logits.shape[1] + seen)
            factors.append(np.full(len(seen), sampling.repetition_penalty))
            amounts.append(counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty)
    if not places:
        return
    at = upload(np.concatenate(places), np.int64, logits.device)
    factor, amount = upload([np.concatenate(factors), np.concatenate(amounts)], np.float32, logits.device)
    values = logits.take(at)
    logits.view(-1).index_copy_(0, at, torch.where(values > 0, values / factor, values * factor) - amount)


def _bias(logits: torch.Tensor, rows: list[tuple[int, LogitsRow]]) -> None:
    """A ban is a bias of minus infinity."""
    width = logits.shape[1]
    places = [index * width + token for index, row in rows for token in row.mask.banned]
    amounts = [-np.inf] * len(places)
    for index, row in rows:
        if bias := row.sequence.sampling.logit_bias:
            places += [index * width + token for token in bias]
            amounts += bias.values()
    if places:
        device = logits.device
        logits.view(-1).index_add_(0, upload(places, np.int64, device), upload(amounts, np.float32, device))


def _constrain(logits: torch.Tensor, rows: list[tuple[int, np.typing.NDArray[np.int32]]]) -> None:
    if not rows:
        return
    device = logits.device
    at = upload([index for index, _ in rows], np.int64, device)
    octets = upload(np.stack([words for _, words in rows]).view(np.uint8), np.uint8, device)
    bits = octets[..., None] & upload(1 << np.arange(8), np.uint8, device)
    logits.index_copy_(0, at, logits[at].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -np.inf))
