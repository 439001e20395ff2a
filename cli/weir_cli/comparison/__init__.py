"""The parts of `weir compare`: saved requests, the servers that get them, and their replies."""
