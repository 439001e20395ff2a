"""API keys, as OpenAI's clients and Anthropic's send them."""

import hmac
from collections.abc import Mapping, Sequence

from weir.shim.api import Refusal

_MISSING = "no API key was given; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"


def check_key(headers: Mapping[str, str], keys: Sequence[str]) -> str:
    """The caller's key. With no keys, anyone may call, and it is empty."""
    if not keys:
        return ""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    for each in given:
        if any(hmac.compare_digest(each.encode(), key.encode()) for key in keys):
            return each
    raise Refusal(401, "the API key is not valid" if any(given) else _MISSING, www_authenticate="Bearer")
