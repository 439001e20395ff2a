"""Starts Triton and the shim on this machine, and ends them together."""
