"""The one error that reading a schema raises."""


class SchemaError(Exception):
    """A schema that cannot be used. The caller knows which field of the request it came from."""
