"""Finding a GGUF file and reading its header. Nothing here needs torch."""
