"""Answers a carrier's bundle of frames with a bundle of deltas."""

import msgspec

from weir_postprocess.service.service import PostprocessService
from weir_protocol.carriers import NOTHING, Bundle, Entry
from weir_protocol.errors import WeirError
from weir_protocol.tensors import DELTA_ONLY, Tensors, strings
from weir_runtime.responder import Responder

_BUNDLES = msgspec.json.Decoder(Bundle)
_PARAMETERS = msgspec.json.encode({DELTA_ONLY: True}).decode()


class _Answers:
    """A `Responder` for each of a bundle's streams in turn."""

    def __init__(self, cancelled: bool) -> None:
        self.entries: list[Entry] = []
        self.stream = 0
        self._cancelled = cancelled

    def send(self, outputs: Tensors) -> None:
        self.entries.append(Entry(self.stream, msgspec.Raw(outputs["delta"][0])))

    def finish(self, outputs: Tensors | None = None) -> None:
        if outputs:
            self.send(outputs)

    def fail(self, error: WeirError) -> None:
        self.entries.append(Entry(self.stream, error=error.written(), last=True))

    def cancelled(self) -> bool:
        return self._cancelled


def answer_bundle(service: PostprocessService, data: bytes, responder: Responder) -> None:
    try:
        bundle = _BUNDLES.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        responder.fail(WeirError(f"not a frame: {error}", "frame"))
        return
    answers = _Answers(responder.cancelled())
    for entry in bundle.entries:
        answers.stream = entry.stream
        if entry.data != NOTHING:
            service.take(bytes(entry.data), lambda: _PARAMETERS, answers, bundle.logged_by_shim)
        if entry.last:
            answers.entries.append(Entry(entry.stream, error=entry.error, last=True))
    # Even with no entries, since the shim waits for every number.
    responder.finish({"delta": strings(msgspec.json.encode(Bundle(bundle.number, answers.entries)))})
