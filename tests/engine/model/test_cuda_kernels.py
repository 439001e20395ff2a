"""The CUDA kernels in the interpreter."""

import pytest
import torch

from harness.host_device import HostDevice
from tests.engine.model import kernel_checks as checks
from weir_engine.cuda.runner import CudaRunner
from weir_engine.patches.flat_pass import LayerShape

# A prompt's later chunk, a decode whose keys are split, a draft, and a first token.
MIXED = [(30, 66), (300, 1), (126, 6), (0, 1)]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (LayerShape(4, 2, 16, 16), {}),
        (LayerShape(3, 1, 24, 20), {"window": 3}),
        (LayerShape(1, 1, 16, 16), {"window": 200, "softcap": 1.5}),
        (LayerShape(5, 1, 8, 8), {"sinks": True}),
        (LayerShape(2, 1, 16, 16), {"sinks": True, "window": 70}),
        (LayerShape(3, 1, 8, 40), {"latent": True}),
    ],
)
def test_paged_attention_equals_sdpa(shape, options):
    checks.check_attention(HostDevice(), shape, MIXED, **options)


def test_paged_attention_equals_sdpa_in_16_bits():
    checks.check_attention(HostDevice(torch.float16), LayerShape(2, 1, 16, 16), MIXED)


def test_attention_reaches_cache_offsets_beyond_32_bits():
    # Only the pages that are written take memory.
    checks.check_attention(HostDevice(torch.float16), LayerShape(1, 1, 16, 16), [(20, 2)], first_block=2**23)


def test_add_norm_equals_torch():
    checks.check_add_norm(HostDevice(), 3, 50)


def test_the_activation_equals_torch():
    checks.check_gated_silu(HostDevice(), 2, 1100)


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("norms", [False, True])
def test_rotary_and_the_cache_write_equal_torch(rotary, norms):
    checks.check_rotary(HostDevice(), 6, 2, 24, rotary=rotary, norms=norms)


@pytest.mark.parametrize("form", checks.FORMS)
def test_each_form_multiplies_and_looks_up_as_its_dequantized_matrix(form):
    checks.check_linear(HostDevice(), [form], 3, 300, 70)
    checks.check_look_up(HostDevice(), form, 17, 300)


@pytest.mark.parametrize(
    ("rows", "inputs"), [(0, 40), (1, 1100), (17, 1100), (128, 40), (130, 40), (768, 40)]
)
def test_each_tile_and_split_inputs_give_the_same_product(rows, inputs):
    checks.check_linear(HostDevice(torch.float16), ["q4_k"], rows, inputs, 70, bias=rows != 130)


def test_many_rows_unpack_a_matrix_in_the_order_of_its_inputs():
    checks.check_linear(HostDevice(), ["gptq"], 768, 140, 20, bias=False)


def test_neighbours_of_one_form_share_a_product_and_others_write_beside_them():
    forms = ["q4_k", "q4_k", "q6_k", None, None, "gptq", "gptq"]
    assert len(checks.check_linear(HostDevice(), forms, 2, 1024, 20).matrices) == 5


@pytest.mark.parametrize(
    ("form", "bits"), [("q4_0", 4.5), ("q4_k", 5), ("q6_k", 7), ("gptq", 4.5), ("fp4", 4.5), ("fp8", 8.25)]
)
def test_a_packed_matrix_stays_small_and_needs_no_table(form, bits):
    packed, _ = checks.matrix_and_reference(HostDevice(), form, 8, 512)
    parts = packed.low, packed.high, packed.scales, packed.offsets, packed.table
    assert 8 * sum(part.nbytes for part in parts if part is not None) == bits * 8 * 512


@pytest.mark.parametrize("form", [None, "fp4", "gptq"])
def test_each_row_meets_its_own_experts(form):
    # The first expert takes two tiles of rows, and two experts get no row.
    chosen = torch.tensor([[0, 4]] + [[2, 0]] * 3 + [[0, 2]] * 14)
    checks.check_experts(HostDevice(), form, 5, chosen, 140, 70)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("normalized", [True, False])
def test_experts_are_chosen_sorted_and_mixed_as_in_torch(normalized):
    checks.check_routing(HostDevice(), 4, 7, 3, normalized=normalized)


@pytest.mark.parametrize("delta", [True, False])
def test_the_recurrences_equal_a_loop_in_torch(delta):
    checks.check_recurrences(HostDevice(), (2, 1, 130, 12), [1, 10, 2], delta=delta)


def test_a_gpu_draws_the_token_that_a_cpu_draws():
    checks.check_draw(CudaRunner.draw, "cpu", 9000, [0.3, 0.97])


def test_a_group_of_more_heads_than_a_narrow_tile_has_lanes_equals_sdpa():
    checks.check_attention(HostDevice(), LayerShape(20, 1, 8, 8), [(130, 1)])
