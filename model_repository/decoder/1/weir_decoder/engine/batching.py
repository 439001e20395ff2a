"""A step's chunks as the flat arrays that a runner takes."""

from array import array
from collections.abc import Mapping

import numpy as np
import torch

from weir_decoder.engine.scheduler import Chunk
from weir_decoder.engine.sequence import Sequence
from weir_decoder.engine.transfer import upload
from weir_decoder.model.runner import BLOCK_SIZE, Batch, Ints


def flatten(
    chunks: list[Chunk], states: Ints | None, ahead: Mapping[Sequence, int], sampled: torch.Tensor | None
) -> Batch:
    """`ahead` says where in `sampled` a sequence's last token is, if the host has not seen it."""
    tokens, positions, slots, starts, lengths, wanted, tables = (array("i") for _ in range(7))
    carried_rows, carried_from = [], []
    width = max(len(chunk.sequence.pages.blocks) for chunk in chunks)
    padding = array("i", [0]) * width
    for chunk in chunks:
        sequence, length = chunk.sequence, chunk.end + len(chunk.draft)
        blocks = sequence.pages.blocks
        starts.append(len(tokens))
        lengths.append(length)
        for place in range(chunk.start, length):
            if place + 1 in chunk.predicted:
                wanted.append(len(slots))
            positions.append(place)
            slots.append(blocks[place // BLOCK_SIZE] * BLOCK_SIZE + place % BLOCK_SIZE)
        tokens += sequence.tokens[chunk.start : chunk.end]
        if chunk.end > len(sequence.tokens):
            carried_rows.append(len(tokens))
            carried_from.append(ahead[sequence])
            tokens.append(0)
        tokens.fromlist(chunk.draft)
        tables += blocks
        tables += padding[len(blocks) :]
    starts.append(len(tokens))
    carried = None
    if sampled is not None and carried_rows:
        carried = np.array(carried_rows, np.int32), sampled[upload(carried_from, np.int64, sampled.device)]
    return Batch(
        tokens=np.asarray(tokens),
        positions=np.asarray(positions),
        slots=np.asarray(slots),
        starts=np.asarray(starts),
        lengths=np.asarray(lengths),
        tables=np.asarray(tables).reshape(-1, width),
        wanted=np.asarray(wanted),
        carried=carried,
        states=states,
    )
