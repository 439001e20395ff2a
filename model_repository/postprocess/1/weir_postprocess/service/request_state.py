"""One request's choices, from its frames to the deltas that are ready to go out."""

from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from weir_postprocess.choice import ChoiceProcessor
from weir_postprocess.service.dump import Dump, new_traces
from weir_postprocess.service.outputs import PlainTensors, json_items
from weir_postprocess.stage import CallOutcome
from weir_protocol.deltas import Delta, Usage, join
from weir_protocol.errors import Code
from weir_protocol.frames import Frame, StreamHeader, TokenChunk
from weir_protocol.held_reply import HeldReply
from weir_protocol.tensors import Tensors, json_tensor
from weir_protocol.traces import RequestTrace
from weir_runtime import traces


class RequestState:
    def __init__(
        self, decoder: str, header: StreamHeader, delta_only: bool, dump: Dump | None, logged_by_shim: bool
    ) -> None:
        self.decoder = decoder
        self.logged_by_shim = logged_by_shim
        # Only the dump needs the prompt, which may be megabytes. A copy lets go of the bundle around it.
        sent, origin = (header.sent.copy(), header.origin) if dump else (Raw(b"null"), None)
        self.header = header = replace(header, sent=sent, origin=origin)
        self.next_number = 0
        # Of the choice that finished last.
        self.call_outcomes: list[CallOutcome] = []
        # Where traces are on, with the last delta of each choice that has ended.
        self.trace: RequestTrace | None = None
        self._ends: dict[int, Delta] = {}
        self._dump = dump
        self._tensors = None if delta_only else PlainTensors(header)
        self.held = HeldReply(header.max_reply_bytes, copies=1 if delta_only else 2)
        tools = header.request.options.declared_tools(header.schemas)
        self._open = {
            index: ChoiceProcessor(header, index, tools) for index in range(header.request.options.n)
        }
        self._traces = new_traces(len(self._open)) if dump else {}

    @property
    def finished(self) -> bool:
        return not self._open

    def feed(self, chunk: TokenChunk) -> list[Delta]:
        choice = self._open.get(chunk.choice)
        if choice is None:
            return []
        # First, in case this chunk breaks a stage.
        if trace := self._traces.get(chunk.choice):
            trace.chunks.append(replace(chunk, logprobs=None, prompt_logprobs=None))
        deltas = choice.feed(chunk)
        if trace:
            trace.deltas += [replace(delta, logprobs=[], prompt_logprobs=[]) for delta in deltas]
        if choice.finished:
            self.call_outcomes = list(choice.call_outcomes())
            self._close(chunk.choice, deltas[-1])
        return deltas

    def responses(self, frame: Frame, deltas: list[Delta]) -> list[list[Delta]]:
        """What the client gets for a frame that gave these deltas."""
        request = self.header.request
        if self._tensors:
            for delta in deltas:
                self._tensors.take(delta)
        if not request.stream:
            for delta in deltas:
                self.held.count(delta)
                delta.logprobs, delta.prompt_logprobs = (
                    _as_json(delta.logprobs),
                    _as_json(delta.prompt_logprobs),
                )
                self.held.add(delta)
            deltas = list(map(join, self.held.take())) if self.finished else []
        announced = frame.number == 0 and request.options.announce
        batches = [[Delta(usage=Usage(self.header.prompt_tokens))] if announced else [], deltas]
        return list(filter(None, batches))

    def render(self, deltas: list[Delta]) -> Tensors:
        return self._tensors.render(deltas) if self._tensors else json_tensor("delta", deltas)

    def abandon(self, error: Code | None = None) -> None:
        """The choices still open go to the dump too: the output that broke a stage is the one to replay."""
        if self.trace and error:
            self.trace = replace(self.trace, error=error)
        for index, choice in list(self._open.items()):
            self._close(index, choice.account())

    def _close(self, index: int, last: Delta) -> None:
        del self._open[index]
        if self.trace and traces.recorder:
            self._ends[index] = replace(last, logprobs=[], prompt_logprobs=[])
            if self.finished:
                ends = [self._ends[each] for each in sorted(self._ends)]
                traces.recorder.record(self.trace, self.header.request.options, ends)
        if self._dump:
            self._dump.write(self.header, index, self._traces.pop(index))


def _as_json(entries: list[Any]) -> list[Any]:
    """A third of their memory as objects, and all that they are still needed for."""
    return [json_items(entries)] if entries else entries
