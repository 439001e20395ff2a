"""The streaming parser that says whether each byte is reasoning, content or part of a call."""
