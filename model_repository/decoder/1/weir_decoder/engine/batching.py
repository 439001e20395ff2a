"""Flattens a step's segments into the arrays that a runner takes."""

from array import array
from collections.abc import Mapping

import numpy as np
import torch

from weir_decoder.engine.scheduler import Segment
from weir_decoder.engine.sequence import Sequence
from weir_decoder.engine.transfer import upload
from weir_decoder.model.runner import BLOCK_SIZE, Batch, Ints


def flatten(
    segments: list[Segment], states: Ints | None, ahead: Mapping[Sequence, int], sampled: torch.Tensor | None
) -> Batch:
    """The step's batch.

    With overlap scheduling, a sequence's last token may still be on the GPU. `ahead` maps each such sequence
    to that token's index in `sampled`.
    """
    tokens, tables = array("i"), array("i")
    bounds: list[int] = []
    carried_rows, carried_from = [], []
    blocks = [segment.sequence.block_table.blocks for segment in segments]
    width = max(map(len, blocks))
    padding = array("i", [0]) * width
    for segment, own in zip(segments, blocks, strict=True):
        sequence, end, predicted = segment.sequence, segment.end, segment.predicted
        bounds += segment.start, end + len(segment.draft), predicted.start, predicted.stop
        tokens += sequence.tokens[segment.start : end]
        if ahead and end > len(sequence.tokens):
            carried_rows.append(len(tokens))
            carried_from.append(ahead[sequence])
            tokens.append(0)
        if segment.draft:
            tokens.fromlist(segment.draft)
        tables += own + padding[len(own) :]
    firsts, lengths, predicts_from, predicts_to = np.array(bounds, np.int32).reshape(-1, 4).T.copy()
    starts = np.zeros(len(segments) + 1, np.int32)
    np.cumsum(lengths - firsts, out=starts[1:])
    owners = np.repeat(np.arange(len(segments)), lengths - firsts)
    positions = np.arange(len(tokens), dtype=np.int32) + (firsts - starts[:-1])[owners]
    table = np.asarray(tables).reshape(-1, width)
    wanted = (positions + 1 >= predicts_from[owners]) & (positions + 1 < predicts_to[owners])
    carried = None
    if sampled is not None and carried_rows:
        carried = np.array(carried_rows, np.int32), sampled[upload(carried_from, np.int64, sampled.device)]
    return Batch(
        tokens=np.asarray(tokens),
        positions=positions,
        slots=table[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        starts=starts,
        lengths=lengths,
        tables=table,
        wanted=np.flatnonzero(wanted).astype(np.int32),
        carried=carried,
        states=states,
    )
