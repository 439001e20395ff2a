"""Builds Lark grammars from JSON schemas."""
