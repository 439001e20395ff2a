"""GGUF files as the models of transformers."""
