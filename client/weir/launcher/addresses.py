"""Where a server listens."""

import os
import socket
from contextlib import ExitStack
from typing import NamedTuple

from weir_protocol.errors import WeirError


class Addresses(NamedTuple):
    host: str
    port: int
    http_port: int
    grpc_port: int
    metrics_port: int

    @property
    def reachable_host(self) -> str:
        return "127.0.0.1" if self.host == "0.0.0.0" else self.host

    def checked(self) -> "Addresses":
        """With the host as a number, once all four ports are known to be free."""
        try:
            host = socket.gethostbyname(self.host)
        except (OSError, UnicodeError):
            raise WeirError(f"{self.host!r} is not an IPv4 address or a name for one", "--host") from None
        # Each stays bound until all are tried, which also catches one port given twice.
        with ExitStack() as bound:
            for field in self._fields[1:]:
                port = getattr(self, field)
                try:
                    bound.enter_context(socket.create_server((host, port)))
                except OSError as error:
                    reason = os.strerror(error.errno or 0).lower()
                    flag = "--" + field.replace("_", "-")
                    raise WeirError(f"cannot listen on {host}:{port}: {reason}", flag) from None
        return self._replace(host=host)
