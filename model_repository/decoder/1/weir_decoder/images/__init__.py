"""Images in a request: how they are read, and what a backend that sees them offers."""
