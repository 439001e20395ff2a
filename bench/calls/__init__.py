"""Working tool calls from a real model, through Weir and through vLLM: `make bench-calls`."""
