"""Grammars that hold an answer to JSON or to a call. Only `interface` imports without llguidance."""
