"""What a start prepares, so that no request waits for a compiler or a tuner."""

import sys
from types import ModuleType

import pytest
import torch
import triton
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
from triton.runtime import KernelInterface, OutOfResources

from harness.host_device import HostDevice
from tests.engine.model import kernel_checks as checks
from tests.engine.model import warm_up
from weir_engine.cuda.kernels import chunked_delta
from weir_engine.cuda.kernels.layer import _activate
from weir_engine.cuda.kernels.tiles import launch_fitting


def variant(kernel, args, options):
    """What Triton compiles a kernel anew for."""
    annotations, unspecialized = kernel.fn.__annotations__, kernel.kwargs.get("do_not_specialize") or ()

    def kind(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if value is None or annotations.get(name, triton.language.constexpr) is triton.language.constexpr:
            return value
        return isinstance(value, int) and name not in unspecialized and (value == 1, value % 16 == 0)

    given = dict(zip(kernel.arg_names, args, strict=False)) | options
    return kernel.fn.__name__, *((name, kind(name, value)) for name, value in sorted(given.items()))


@pytest.fixture
def library(monkeypatch):
    """Installs a module in the place of flash-linear-attention's."""

    def install(**names):
        module = None
        if names:
            vars(module := ModuleType("fla.ops.gated_delta_rule")).update(names)
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
        chunked_delta.load_rule.cache_clear()

    yield install
    chunked_delta.load_rule.cache_clear()


def rule_in_torch(q, k, v, *, initial_state, state_v_first, **options):
    assert state_v_first
    q, k = (each.repeat_interleave(v.shape[2] // q.shape[2], 2) for each in (q, k))
    out, state = torch_chunk_gated_delta_rule(q, k, v, initial_state=initial_state.mT, **options)
    return out, state.mT


@pytest.mark.parametrize("kind", warm_up.CHANGES)
def test_the_start_runs_every_variant_of_every_kernel_also_for_a_shared_prefix(monkeypatch, library, kind):
    seen = set()

    def note(kernel, grid):
        return lambda *args, **options: seen.add(variant(kernel, args, options))

    library()
    monkeypatch.setattr(KernelInterface, "__getitem__", note)
    runner = warm_up.start(kind, HostDevice(free=2**24), cuda_graphs=False)
    warm, seen = seen, set()
    for step in warm_up.steps(runner):
        runner.forward(step)
    assert any(("members", (torch.int32, True)) in each for each in seen)
    assert seen - warm == set()


def test_a_kernel_that_overflows_loses_stages_once_and_one_that_cannot_fit_raises():
    tried = []

    def kernel(rows, *, num_stages, size):
        tried.append(num_stages)
        if num_stages * size > 100:
            raise OutOfResources(num_stages * size, 100, "shared memory")

    for rows, size in ((1, 40), (2, 40), (1, 20)):
        launch_fitting(kernel, rows, num_stages=4, size=size)
    assert tried == [4, 3, 2, 2, 4]
    with pytest.raises(OutOfResources):
        launch_fitting(kernel, 1, num_stages=2, size=101)


def test_a_long_prompt_runs_the_delta_rule_in_chunks_beside_short_ones(monkeypatch, library):
    monkeypatch.setattr(chunked_delta, "CHUNKED_ROWS", 4)
    library(chunk_gated_delta_rule=rule_in_torch)
    checks.check_chunked_delta(HostDevice(), (2, 1, 64, 8), [4, 5, 3])


@pytest.mark.parametrize("names", [{}, {"chunk_gated_delta_rule": lambda q, k, v, **options: None}])
def test_without_a_recent_library_a_long_prompt_is_scanned_and_the_log_says_so(library, caplog, names):
    library(**names)
    assert chunked_delta.load_rule() is None
    assert "slower without fla-core" in caplog.text


def test_each_of_the_librarys_tuners_is_left_one_of_its_own_candidates(library):
    configs = [triton.Config({"BV": size}, num_warps=warps) for size in (16, 32, 64) for warps in (1, 2)]
    tuner = triton.autotune(configs, key=[])(_activate)
    library(chunk_gated_delta_rule=rule_in_torch, kernel=triton.heuristics({})(tuner))
    assert chunked_delta.load_rule() is rule_in_torch
    tuner.nargs = {}
    assert tuner.prune_configs({}) == [triton.Config({"BV": 32}, num_warps=2)]
