"""Weir's own engine: continuous batching of one model, on CUDA or a CPU."""
