"""Where a server listens."""

import errno
import os
import socket
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

from weir_protocol.errors import WeirError

_LOOPBACK = "127.0.0.1"
# The processes of a server that has just been killed may hold its ports a moment longer.
_RELEASE_SECONDS = 3


class Addresses(NamedTuple):
    host: str
    port: int
    http_port: int
    grpc_port: int
    metrics_port: int
    # The host for Triton's HTTP and gRPC ports. `checked` fills it in if it is empty.
    triton_host: str = ""

    @property
    def shim(self) -> str:
        return _reachable(self.host, self.port)

    @property
    def http(self) -> str:
        return _reachable(self.triton_host, self.http_port)

    @property
    def grpc(self) -> str:
        return _reachable(self.triton_host, self.grpc_port)

    @property
    def metrics(self) -> str:
        return _reachable(self.host, self.metrics_port)

    def checked(self, keyed: bool) -> "Addresses":
        """A copy with the hosts resolved to IP addresses. Raises unless all four ports are free."""
        host = _resolve(self.host, "--host")
        # Triton checks no API key, so exposing its ports would bypass the shim's check.
        triton = _resolve(self.triton_host or (_LOOPBACK if keyed else host), "--triton-host")
        ports = {
            "--port": (host, self.port),
            "--http-port": (triton, self.http_port),
            "--grpc-port": (triton, self.grpc_port),
            "--metrics-port": (host, self.metrics_port),
        }
        # Each stays bound until all are tried, which also catches one port given twice.
        with ExitStack() as bound:
            for flag, address in ports.items():
                try:
                    bound.enter_context(_bind(address))
                except OSError as error:
                    reason = os.strerror(error.errno or 0).lower()
                    raise WeirError(f"cannot listen on {address[0]}:{address[1]}: {reason}", flag) from None
        return self._replace(host=host, triton_host=triton)


def _bind(address: tuple[str, int]) -> socket.socket:
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        try:
            return socket.create_server(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def _resolve(host: str, flag: str) -> str:
    # An empty name, as from an unset variable, would mean every interface.
    with suppress(OSError, UnicodeError):
        if host:
            return socket.gethostbyname(host)
    raise WeirError(f"{host!r} is not an IPv4 address or a name for one", flag)


def _reachable(host: str, port: int) -> str:
    return f"{_LOOPBACK if host == '0.0.0.0' else host}:{port}"
