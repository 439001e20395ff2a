"""A step's chunks as the flat arrays that a runner takes."""

from array import array
from collections.abc import Mapping

import numpy as np
import torch

from weir_decoder.engine.scheduler import Chunk
from weir_decoder.engine.sequence import Sequence
from weir_decoder.engine.transfer import upload
from weir_decoder.model.runner import BLOCK_SIZE, Batch


def predicted(chunk: Chunk) -> range:
    """The places in the sequence for which this chunk must give logits."""
    unscored = chunk.sequence.unscored
    first = max(unscored.start, chunk.start + 1) if unscored else chunk.end
    wanted = chunk.final or unscored
    return range(first, chunk.end + len(chunk.draft) + 1 if wanted else 0)


def flatten(chunks: list[Chunk], ahead: Mapping[Sequence, int], sampled: torch.Tensor | None) -> Batch:
    """`ahead` says where in `sampled` a sequence's last token is, if the host has not seen it."""
    tokens = array("i")
    starts, lengths = [0], []
    wanted: list[int] = []
    carried_rows, carried_from = [], []
    tables = np.zeros((len(chunks), max(len(c.sequence.pages.blocks) for c in chunks)), np.int32)
    for table, chunk in zip(tables, chunks, strict=True):
        sequence, places = chunk.sequence, predicted(chunk)
        shift = len(tokens) - chunk.start - 1
        wanted.extend(range(places.start + shift, places.stop + shift))
        tokens.extend(sequence.tokens[chunk.start : chunk.end])
        if chunk.end > len(sequence.tokens):
            carried_rows.append(len(tokens))
            carried_from.append(ahead[sequence])
            tokens.append(0)
        tokens.extend(chunk.draft)
        starts.append(len(tokens))
        lengths.append(chunk.end + len(chunk.draft))
        table[: len(sequence.pages.blocks)] = sequence.pages.blocks

    start_array, length_array = np.array(starts, np.int32), np.array(lengths, np.int32)
    owner = np.repeat(np.arange(len(chunks)), start_array[1:] - start_array[:-1])
    positions = np.arange(len(tokens), dtype=np.int32) + (length_array - start_array[1:])[owner]
    carried = None
    if sampled is not None and carried_rows:
        carried = np.array(carried_rows, np.int32), sampled[upload(carried_from, np.int64, sampled.device)]
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=positions,
        slots=tables[owner, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        starts=start_array,
        lengths=length_array,
        tables=tables,
        wanted=np.array(wanted, np.int32),
        carried=carried,
    )
