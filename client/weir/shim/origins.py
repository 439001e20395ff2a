"""Keeps pages in a browser out. CORS only hides the reply: a plain POST is sent without asking first."""

import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from weir.shim.api import Refusal

_ANY = "*"
_ADVICE = "to allow it, add its origin to --allowed-origins"


class Origins:
    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = frozenset(allowed)
        # A reverse proxy passes on the name that its clients use.
        self._hosts = {*map(_host_of, allowed), "localhost", socket.gethostname().lower()} - {""}

    def check_origin(self, origin: str | None) -> None:
        if origin is not None and not self._allowed & {origin, _ANY}:
            raise Refusal(403, f"pages from {origin!r} may not call this server; {_ADVICE}", "Origin")

    def check_host(self, host: str | None) -> None:
        """A page whose name was made to resolve to this machine is of the same origin, but keeps its name."""
        if not host or _ANY in self._allowed:
            return
        name = _host_of(host)
        if not (name in self._hosts or name.endswith(".localhost") or _is_local_address(name)):
            raise Refusal(403, f"{host!r} is not a name of this machine; {_ADVICE}, or set --api-key", "Host")


def _host_of(address: str) -> str:
    """Of an origin or a Host header. Empty if it is malformed."""
    try:
        return (urlsplit(address if "://" in address else f"//{address}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_local_address(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified
