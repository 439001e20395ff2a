"""The runner for an NVIDIA card."""
