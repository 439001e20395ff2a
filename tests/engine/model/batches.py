"""Batches as the engine builds them, over blocks in a shuffled order."""

import numpy as np
import torch

from weir_engine.runner import BLANK_STATE, BLOCK_SIZE, Batch


def deal_blocks(lengths, total):
    free = np.random.default_rng(0).permutation(total).tolist()
    return [[free.pop() for _ in range(-(-length // BLOCK_SIZE))] for length in lengths]


def batch_of(prompts, blocks, spans):
    """`spans` maps a sequence to the range of its tokens that this step computes. All rows are wanted."""
    places = [(index, place) for index, span in spans.items() for place in span]
    width = max(len(blocks[index]) for index in spans)
    lists = {
        "tokens": [prompts[index][place] for index, place in places],
        "positions": [place for _, place in places],
        "slots": [blocks[index][at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for index, at in places],
        "starts": np.cumsum([0, *map(len, spans.values())]),
        "lengths": [span.stop for span in spans.values()],
        "tables": [blocks[index] + [0] * (width - len(blocks[index])) for index in spans],
        "wanted": range(len(places)),
        "states": [(index + 1 if span.start else BLANK_STATE, index + 1) for index, span in spans.items()],
    }
    return Batch(**{name: np.array(values, np.int32) for name, values in lists.items()})


def runner_logits(runner, prompts, chunks):
    """Each prompt's logits, computed side by side in steps over chunks of these sizes."""
    blocks = deal_blocks(map(len, prompts), runner.num_blocks)
    logits, done = [[] for _ in prompts], 0
    for size in chunks:
        spans = {i: range(done, min(done + size, len(p))) for i, p in enumerate(prompts) if p[done:]}
        step = runner.forward(batch_of(prompts, blocks, spans)).clone()
        for index, rows in zip(spans, step.split([len(span) for span in spans.values()]), strict=True):
            logits[index].append(rows)
        done += size
    return [torch.cat(rows) for rows in logits]
