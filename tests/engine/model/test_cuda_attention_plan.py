"""Shared prefixes and split keys: the host's plan, and the kernel on it in the interpreter."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.host_device import HostDevice
from tests.engine.model import kernel_checks as checks
from tests.engine.model.few_programs import use_few_programs
from weir_engine.cuda.attention_plan import NARROW_ROWS, SHARED_TOKENS
from weir_engine.cuda.kernels.tasks import MAX_PIECES, Field
from weir_engine.cuda.step_inputs import StepBuffer
from weir_engine.patches.flat_pass import LayerShape
from weir_engine.runner import BLOCK_SIZE, Batch

CONTEXT = 32_000
# Two groups, one with a draft and a member that parts from it early; a loner; and a prompt that shares too.
SEQUENCES = [(200, 1), (170, 3), (90, 1), (40, 1), (32, 2), (50, 1), (100, 66)]
FORKS = [(1, 0, 10), (2, 0, 5), (4, 3, 2), (6, 0, 6)]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (LayerShape(4, 2, 16, 16), {}),
        (LayerShape(3, 1, 24, 20), {"sinks": True, "softcap": 1.5, "rows": 78}),
        (LayerShape(2, 1, 16, 16), {"window": 70}),
        # A tile has two rows, and a prefix comes in pieces of 128 keys.
        (LayerShape(64, 1, 8, 8), {}),
    ],
)
def test_attention_over_a_shared_prefix_equals_sdpa(monkeypatch, shape, options):
    use_few_programs(monkeypatch, SHARED_TOKENS=32, SHARING_SEQUENCES=2, _WIDE_TASKS=4)
    sequences, forks = (SEQUENCES[:-1], FORKS[:-1]) if shape.heads > 4 else (SEQUENCES, FORKS)
    checks.check_attention(HostDevice(), shape, sequences, forks=forks, **options)


def test_a_long_shared_prefix_comes_in_pieces_and_equals_sdpa():
    sequences, forks = [(1100 + index, 1) for index in range(4)], [(index, 0, 66) for index in (1, 2, 3)]
    checks.check_attention(HostDevice(), LayerShape(2, 1, 16, 16), sequences, forks=forks)


def test_a_short_prompt_on_a_long_context_splits_its_keys_and_equals_sdpa():
    checks.check_attention(HostDevice(), LayerShape(1, 1, 16, 16), [(2100, 66)], sinks=True)


def test_a_layer_with_larger_heads_divides_the_tiles_of_a_prompt_and_a_shared_prefix(monkeypatch):
    use_few_programs(
        monkeypatch, SHARED_TOKENS=32, SHARING_SEQUENCES=2, _SHORTEST_WIDE_PIECE=64, _WIDE_TASKS=4
    )
    # The plan's tiles have 64 rows, and this layer's programs take 25.
    sequences, beside = [(40, 20), (35, 9), (60, 66)], [LayerShape(2, 1, 8, 8)]
    checks.check_attention(HostDevice(), LayerShape(5, 1, 8, 8), sequences, forks=[(1, 0, 2)], beside=beside)


def step_of(sequences):
    """Each sequence has a family, the blocks that it shares with that family, more tokens, and new rows."""
    tables, positions = [], []
    for index, (family, shared, more, new) in enumerate(sequences):
        positions.append(np.arange(new) + shared * BLOCK_SIZE + more)
        blocks = np.arange(CONTEXT // BLOCK_SIZE)
        tables.append(blocks + np.where(blocks < shared, family, 10 + index) * len(blocks))
    rows, lengths = np.concatenate(positions), [each[-1] + 1 for each in positions]
    arrays = rows, rows, rows, np.cumsum([0, *map(len, positions)]), lengths, tables, rows[:1]
    return Batch(*(np.array(each, np.int32) for each in arrays))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 1),
            st.sampled_from([0, 63, 64, 65, 1000]),
            st.integers(0, 15_000),
            st.one_of(st.just(1), st.integers(1, NARROW_ROWS + 20)),
        ),
        min_size=1,
        max_size=16,
    ),
    st.sampled_from([1, 4, 20, 128]),
)
def test_any_step_fits_its_graph_and_each_row_meets_each_key_of_a_shared_prefix_once(sequences, heads):
    batch = step_of(sequences)
    rows, owners = len(batch.tokens), np.arange(len(sequences)).repeat(np.diff(batch.starts))
    steps = StepBuffer(HostDevice(), [LayerShape(heads, 1, 16, 16)], rows + 3, 16, CONTEXT)
    step = steps.upload_padded(batch, rows + 3, 1, wanted=1)
    pieces, seen, prefixes, results = {}, Counter(), {}, {}
    for table, tile_rows, splittable, members, most in step.launches:
        for index, values in enumerate(table.tolist()):
            task = dict(zip(Field, values, strict=True))
            assert task[Field.ROWS] <= tile_rows
            for row in range(task[Field.ROWS]):
                own, prefix = task[Field.FIRST_ROW] + row, task[Field.PREFIX]
                if members is not None:
                    blocks = step.tables[task[Field.TABLE] :][: prefix // BLOCK_SIZE].numpy()
                    assert np.array_equal(blocks, batch.tables[owners[members[own]]][: len(blocks)])
                    place = own * task[Field.PIECES] + task[Field.PIECE]
                    assert place < most
                    results[place] = int(members[own]), prefix
                    continue
                assert task[Field.PIECES] == 1 or (index < splittable and task[Field.PIECES] <= MAX_PIECES)
                pieces[own], prefixes[own] = task[Field.PIECES], prefix
                seen[own] += 1
                if prefix and not task[Field.PIECE]:
                    first = (task[Field.FIRST_MEMBER] + row) * task[Field.PREFIX_PIECES]
                    taken = {results.pop(first + each) for each in range(task[Field.PREFIX_PIECES])}
                    assert taken == {(own, prefix)}
                    assert SHARED_TOKENS <= prefix <= batch.positions[own]
    assert not results
    assert seen == pieces
    assert sorted(seen) == list(range(rows + 3))
    for family in (0, 1):
        group = [i for i, s in enumerate(sequences) if s[0] == family and s[1] >= 64 and s[3] <= NARROW_ROWS]
        common = min(sequences[index][1] for index in group) * BLOCK_SIZE if len(group) >= 4 else 0
        assert all(prefixes[batch.starts[index]] == common for index in group)
