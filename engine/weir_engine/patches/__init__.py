"""Runs transformers' own modules on Weir's batches, caches and weights."""
