"""Which rows of which sequences run in a step."""
