"""The signals that drain a server, which Triton does not do by itself."""

import os
import signal
import threading
from collections.abc import Callable, Mapping

# Triton drops an ensemble's streams at SIGTERM, so the launcher drains by signalling the decoder's process.
REFUSE_REQUESTS = signal.SIGUSR1
END_STREAMS = signal.SIGUSR2
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def on_stop(stop: Callable[[bool], None]) -> None:
    """Call `stop` at each signal to stop, with whether to end the drain that an earlier one began."""
    begun = False

    def handle(number: int, _: object) -> None:
        nonlocal begun
        # A terminal that closes may send SIGHUP twice.
        again, begun = begun and number != signal.SIGHUP, True
        stop(again)

    for number in STOP_SIGNALS:
        # `nohup` has asked for SIGHUP to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)


def on_signals(actions: Mapping[int, Callable[[], None]]) -> None:
    """Run each signal's action on a helper thread.

    Python runs ordinary handlers only on the main thread, which is blocked inside Triton between requests.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    for number in actions:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)

    def listen() -> None:
        while True:
            if action := actions.get(os.read(reading, 1)[0]):
                action()

    threading.Thread(target=listen, name="weir-signals", daemon=True).start()
