"""Constrained decoding of JSON and tool calls. Only `interface` can be imported without llguidance."""
