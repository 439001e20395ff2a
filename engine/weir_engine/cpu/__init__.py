"""The forward pass on a CPU: kernels written in Python, compiled by numba for this processor."""
