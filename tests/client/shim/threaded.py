"""A shim in the tests' own process, so that they can change its constants."""

import socket
import threading
from contextlib import contextmanager

from harness.servers import wait_for
from weir.shim.server import Server, listen


@contextmanager
def shim_on_a_thread(app):
    """Yields its URL."""
    shim = Server(app, drain_seconds=0)
    [listener] = listen("127.0.0.1", 0)
    # So that a client that stops reading is felt after kilobytes, not megabytes.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    thread = threading.Thread(target=shim.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        wait_for(lambda: shim.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        shim.stop()
        thread.join(30)
