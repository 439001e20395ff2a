"""A well-behaved client, which streams all the time and notes each silence."""

import json
import threading
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple, Self

_SHORTEST_NOTED = 0.1
_PATIENCE_SECONDS = 60
_RETRY_SECONDS = 0.2


class Silence(NamedTuple):
    """Its times are those of `time.monotonic`."""

    began: float
    ended: float
    # It was the wait for a stream's first token.
    first: bool
    # What it ended in, if not in a token.
    error: str = ""

    @property
    def seconds(self) -> float:
        return self.ended - self.began


class Witness:
    """Asks for one stream after another, on a thread, from when it is entered until it is left."""

    def __init__(self, url: str, key: str = "none", tokens: int = 200) -> None:
        self.silences: list[Silence] = []
        self.chunks = 0
        self._address, self._headers = url.removeprefix("http://"), {"x-api-key": key}
        body = {"prompt": "Hi", "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
        self._body = json.dumps(body | {"stream": True})
        self._heard, self._leaving = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        """Returns once a stream is flowing."""
        self._thread.start()
        if not self._heard.wait(_PATIENCE_SECONDS):
            self._leaving.set()
            raise RuntimeError(f"the witness got no token: {self.silences[-1:]}")
        self.silences.clear()
        return self

    def __exit__(self, *_: object) -> None:
        """Waits for the next chunk, so that a silence under way is noted."""
        self._leaving.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._leaving.is_set():
            self._last, self._first = time.monotonic(), True
            try:
                self._stream()
            except (OSError, HTTPException) as error:
                self._note(repr(error))
                time.sleep(_RETRY_SECONDS)

    def _stream(self) -> None:
        with closing(HTTPConnection(self._address, timeout=_PATIENCE_SECONDS)) as connection:
            connection.request("POST", "/v1/completions", self._body, self._headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise HTTPException(response.status, response.read())
                for line in response:
                    if line.startswith(b"data: [DONE]"):
                        return
                    if not line.startswith(b"data: "):
                        continue
                    if "error" in json.loads(line[6:]):
                        raise HTTPException(line)
                    self._note()
                    self.chunks += 1
                    self._heard.set()
                    if self._leaving.is_set():
                        return
        raise HTTPException("the stream broke off with no error")

    def _note(self, error: str = "") -> None:
        silence = Silence(self._last, time.monotonic(), self._first, error)
        if error or silence.seconds >= _SHORTEST_NOTED:
            self.silences.append(silence)
        self._last, self._first = silence.ended, False
