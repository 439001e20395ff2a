"""The forward pass: models from transformers, with our attention and weights plugged in."""
