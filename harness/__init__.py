"""What the tests, the benchmarks, the soak and the fuzzer share. None of them imports another.

This file imports no library, since the GPU tests run where few are installed.
"""

from pathlib import Path

ROOT = Path(__file__).parents[1]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
