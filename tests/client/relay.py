"""A TCP relay between a shim and Triton, for a test to hold or cut."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port, target):
        self._port, self._target = port, target
        self._sockets = []
        self.flowing = threading.Event()

    def open(self):
        self.flowing.set()
        self._sockets.append(listener := socket.create_server(("127.0.0.1", self._port)))
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def cut(self):
        self.flowing.set()
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop(0) as end:
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener):
        host, port = self._target.split(":")
        with contextlib.suppress(OSError):
            while True:
                ends = [listener.accept()[0], socket.create_connection((host, int(port)))]
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.flowing.wait()
                sink.sendall(data)
