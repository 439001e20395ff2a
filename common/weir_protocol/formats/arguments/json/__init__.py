"""Arguments in JSON."""
