"""A request's bytes as a JSON object, or an error that names the field at fault."""

import codecs
import json

from weir.shim.api import Json
from weir_protocol.aliases import without_nulls
from weir_protocol.errors import WeirError, checked
from weir_protocol.limits import deeper_than, read_json

# Deeper than any real schema, yet shallow enough that later recursion cannot overflow Python's stack.
_MAX_DEPTH = 128


def read_body(text: bytes, max_values: int, left_out: list[str] | None = None) -> Json:
    """The body without its null fields."""
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        parsed = read_json(text, "body", max_values, left_out)
    except WeirError as error:
        if error.code == "too_large":
            raise
        raise _invalid_field(text) or error from None
    body = without_nulls(checked(parsed, Json, "body"))
    for field, value in body.items():
        if deeper_than(value, _MAX_DEPTH):
            raise WeirError(f"is nested more than {_MAX_DEPTH} levels deep", field)
    return body


def _invalid_field(text: bytes) -> WeirError | None:
    """An error naming the field that holds NaN, infinity or bad UTF-8, which lax JSON writers emit."""
    try:
        fields = json.loads(text.decode(errors="surrogateescape"))
    except (ValueError, RecursionError):
        return None
    for field, value in fields.items() if isinstance(fields, dict) else ():
        name = field if field.isprintable() else "body"
        try:
            json.dumps({field: value}, allow_nan=False, ensure_ascii=False).encode()
        except UnicodeError:
            return WeirError("holds bytes that are not UTF-8", name)
        except ValueError:
            return WeirError("holds a number that is not finite", name)
        except RecursionError:
            return None
    return None
