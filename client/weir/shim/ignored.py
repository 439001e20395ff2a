"""Tells the operator of each request field that has no effect, the first time that a client sends it."""

import logging
from collections.abc import Iterable

from weir_protocol.aliases import GUIDED
from weir_protocol.options import Options

_EVERYWHERE = {
    *Options.__struct_fields__,
    *GUIDED,
    "model",
    "stream",
    "max_completion_tokens",
    "top_logprobs",
}
# Clients choose the names, so both their number and their length are bounded.
_MOST_NAMES, _LONGEST_NAME = 256, 64

log = logging.getLogger("weir.shim")


class IgnoredFields:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log(self, sent: Iterable[str], read: frozenset[str]) -> None:
        """`read` are the fields that this API has beside the options."""
        for field in sent:
            if field not in _EVERYWHERE and field not in read and len(self._logged) < _MOST_NAMES:
                if (name := field[:_LONGEST_NAME]) not in self._logged:
                    log.warning("the request field %r is ignored; this is logged once", name)
                self._logged.add(name)
