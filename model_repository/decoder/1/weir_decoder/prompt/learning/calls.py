"""Learns how calls are written: what frames one, and which markers repeat for a second."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from weir_decoder.prompt.learning import known
from weir_decoder.prompt.learning.bodies import Body, read_body
from weir_decoder.prompt.learning.layout import Layout
from weir_decoder.prompt.learning.samples import ONE_ARGUMENT, Arguments, Samples
from weir_decoder.prompt.probes import NAMES, VALUES
from weir_formats.arguments.json.syntax import JsonObject
from weir_formats.chat_format import Calls, Syntax
from weir_formats.dialects import DIALECTS
from weir_formats.markers import NAME, any_of


class _Frame(NamedTuple):
    opener: str
    call_open: str
    call_close: str
    closer: str
    # None if each call has a block of its own.
    separator: str | None = None


class CallSamples:
    def __init__(self, samples: Samples, layout: Layout) -> None:
        self._samples, self._layout, self._atoms = samples, layout, samples.atoms
        form = layout.format
        channels = [form.channels.start, form.channels.end] if form.channels else []
        empty_answer = rf"{re.escape(form.answer_open)}\s*{re.escape(form.answer[1])}"
        markers = any_of(marker.strip() for marker in (*form.reasoning, *channels))
        self._before_calls = re.compile(
            rf"\A(?:\s*(?:{empty_answer if form.answer[0] else '(?!)'}|{markers}))*"
        )
        two = samples.last_turn(samples.calling(ONE_ARGUMENT, ONE_ARGUMENT))
        self.parallel = NAMES[1] in two
        # Some templates end the turn only after a second call.
        whole = two if self.parallel else samples.last_turn(samples.calling(ONE_ARGUMENT))
        self.stop = layout.split_at_stop(whole.rpartition(VALUES[0])[2], two)[1]

    def text(self, *arguments: Arguments) -> str:
        """What the model would write for these calls, with no reasoning and no stop token."""
        text = self._layout.turn(self._samples.last_turn(self._samples.calling(*arguments)))
        text = self._before_calls.sub("", text)
        if self.stop and (at := text.find(self.stop, text.rfind(NAMES[len(arguments) - 1]))) >= 0:
            text = text[:at]
        form = self._layout.format
        return text.rstrip().removesuffix(form.channels.end if form.channels else form.ending).lstrip("\n")

    def candidates(self) -> Iterator[tuple[str, Calls]]:
        """With their names, if any. The dialects come first, since they know how models err."""
        sample = self.text(ONE_ARGUMENT)
        for name in DIALECTS:
            yield name, known.dialect_calls(name, sample)
        try:
            if learned := self._learned():
                yield "", known.with_variants(learned)
        except ValueError:  # The samples are not written alike, or their markers make no format.
            return

    def _learned(self) -> Calls | None:
        if not (body := read_body(self.text, self._atoms)):
            return None
        frame = self._frame(*self._around(body), body.syntax)
        opener, closer = frame.opener, frame.closer.strip()
        listed = opener.rstrip().endswith("[") and closer.startswith("]")
        if listed:
            opener, closer = opener.rstrip()[:-1], closer[1:].strip()
        header, opener, in_header = self._header(opener)
        return Calls(
            body.framed(frame.call_open, frame.call_close),
            ((opener.rstrip() if in_header else opener.strip(), closer),),
            many_a_block=listed or frame.separator is not None,
            listed=listed,
            separator="," if listed else (frame.separator or "").strip(),
            header=header,
            in_header=in_header,
            # A token of its own is no slip, so the model means it wherever it stands.
            closes_thinking=opener.strip() in self._samples.added and not self._layout.format.channels,
        )

    def _around(self, body: Body) -> tuple[str, str | None, str]:
        """What stands before, between and after the bodies in one message, which may have only one."""
        two, channels = self.text(ONE_ARGUMENT, ONE_ARGUMENT), self._layout.format.channels
        if self.parallel and not (channels and channels.end in two):
            before, between, after = body.split(two)
            return before, between, after
        before, after = body.split(self.text(ONE_ARGUMENT))
        return before, None, after

    def _frame(self, before: str, between: str | None, after: str, syntax: Syntax) -> _Frame:
        atoms = self._atoms
        if between is not None:
            opener, call_open = atoms.split_end(before, between)
            rest = atoms.split_end(between, call_open)[0]
            call_close, closer = atoms.split_start(after, rest)
            if opener.strip() or closer.strip():
                return _Frame(opener, call_open, call_close, closer, atoms.split_start(rest, call_close)[1])
        if isinstance(syntax, JsonObject):
            return _Frame(before, "", "", after)
        header, rest, _ = self._header(before)
        opener, call_open = atoms.after_first_marker(rest)
        call_close, closer = atoms.before_last_marker(after)
        return _Frame(header + opener, call_open, call_close, closer)

    def _header(self, opener: str) -> tuple[str, str, bool]:
        """With channels: the header, the opener without it, and whether the opener ends the header."""
        if not (channels := self._layout.format.channels):
            return "", opener, False
        for end, in_header in (channels.header_end, False), (NAME, True):
            if end and end in opener:
                header, _, rest = opener.partition(end)
                return header + end, rest, in_header
        return "", opener, True
