"""The CUDA kernels through the compiler, for each generation of cards."""

import os
import subprocess
import sys

import pytest

from tests.decoder.model.compile_kernels import SHARED_BYTES

TILED = {"_attend", "_join", "_multiply", "_add_splits", "_sort_routes"}
REST = {"_add_norm", "_rotate_and_store", "_activate", "_convolve", "_scan", "_look_up", "_draw"}
REST |= {"_choose_experts", "_mix_experts"}


def compiled(capability, *parts):
    """The names of the kernels, once they are all seen to fit the card."""
    command = [sys.executable, "-m", "tests.decoder.model.compile_kernels", str(capability), *parts]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [line.split() for line in done.stdout.splitlines()]
    assert [each for each in kernels if int(each[1]) > SHARED_BYTES[capability]] == []
    return {name for name, _ in kernels}


def test_every_kernel_compiles_for_an_h100():
    assert compiled(90, "rest") >= REST


@pytest.mark.formats
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_tile_fits_the_shared_memory_of_each_generation(capability):
    assert compiled(capability, "tiled") >= TILED


@pytest.mark.formats
@pytest.mark.parametrize("capability", [89, 90, 100])
def test_the_fp8_kernels_fit_each_generation_that_has_fp8(capability):
    assert compiled(capability, "fp8") >= {"_round_to_fp8", "_multiply"}
