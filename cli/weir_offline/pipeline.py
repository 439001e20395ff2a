"""A backend joined to postprocess, as the ensemble joins them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from weir_decoder.backends.protocol import Backend
from weir_decoder.decoder import Decoder
from weir_decoder.generation import Generation
from weir_postprocess.choice import ChoiceProcessor
from weir_protocol.deltas import Delta, join
from weir_protocol.errors import WeirError
from weir_protocol.frames import StreamHeader
from weir_protocol.request import Request


@dataclass(slots=True)
class Choice:
    """One choice on both sides of the pipeline."""

    generation: Generation
    processor: ChoiceProcessor
    # The tokens that postprocess has been sent, and what it made of them.
    sent: list[int] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)

    @property
    def reply(self) -> Delta:
        return join(self.deltas)


class Pipeline:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._choices: dict[Generation, Choice] = {}

    def add(self, header: StreamHeader, generations: list[Generation]) -> list[Choice]:
        """Takes what `Decoder.prepare` returns."""
        choices = {each: Choice(each, ChoiceProcessor(header, each.choice)) for each in generations}
        self._choices |= choices
        self._backend.add(generations)
        return list(choices.values())

    def step(self) -> None:
        """One step of the backend. The error of any choice is raised."""
        for generation, result in self._backend.step():
            if isinstance(result, WeirError):
                raise result
            choice = self._choices[generation]
            choice.sent += result.ids
            choice.deltas += choice.processor.feed(result)
            if result.ending:
                del self._choices[generation]
            elif choice.processor.finished:
                self._backend.abort(generation)

    def run(self) -> None:
        while self._backend.has_work():
            self.step()


def generate(decoder: Decoder, requests: Iterable[Request]) -> list[Choice]:
    """Runs the requests together to their ends, and returns all their choices in order."""
    pipeline = Pipeline(decoder.backend)
    choices = [
        choice
        for number, request in enumerate(requests)
        for choice in pipeline.add(*decoder.prepare(request, str(number)))
    ]
    pipeline.run()
    return choices
