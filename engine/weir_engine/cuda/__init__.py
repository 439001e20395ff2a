"""The runner for an NVIDIA GPU."""
