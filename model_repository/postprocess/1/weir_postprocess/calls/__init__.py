"""Reads one call in any dialect, and writes its arguments as JSON."""
