"""Kernels in the Triton language, each beside the function that launches it."""
