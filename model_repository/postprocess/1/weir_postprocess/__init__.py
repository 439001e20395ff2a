"""The postprocess model decides what the client sees."""
