"""Learns how a turn is laid out: its reasoning, the answer's wrapper or its channels, and its end."""

import re
from typing import Any

from msgspec.structs import replace

from weir_decoder.prompt.learning import known
from weir_decoder.prompt.learning.samples import Samples
from weir_decoder.prompt.probes import ANSWER, NAMES, QUESTION, THOUGHT, rendered
from weir_formats.chat_format import Channels, ChatFormat, Pair
from weir_formats.dialects import DIALECTS
from weir_formats.markers import is_distinct

_PLAIN = DIALECTS["hermes"]
_OF_THINKING = re.compile("think|thought|reason", re.IGNORECASE)


class Layout:
    """`format` has all but the calls."""

    def __init__(self, samples: Samples) -> None:
        self._samples, self._atoms = samples, samples.atoms
        self._thought = next(samples.with_thought(), "")
        before, found, after = samples.last_turn(ANSWER).partition(ANSWER.content)
        self._before_answer = before if found else ""
        earlier, found, _ = samples.earlier_turn(ANSWER).partition(ANSWER.content)
        starts = [samples.prompt(False), self._before_answer, earlier if found else "", self._thought]
        # From the question to where the model's own output starts, with no thinking opened.
        self._header = self._atoms.split_start(samples.prompt(), *filter(None, starts))[0]
        self.format = self._with_channels() or self._with_markers()
        if not self.format.channels:
            self.format, after = self._with_wrapper(self.format, after)
        ending, stop = self.split_at_stop(after)
        ending = ending.strip().removeprefix(self.format.channels.end if self.format.channels else "")
        ending = ending if is_distinct(ending) else ""
        self.format = replace(self.format, name="", ending=ending, stops=(stop,) if stop else ())

    def turn(self, text: str) -> str:
        """A sample, from where the model's output starts."""
        return self._atoms.split_start(text, self._header)[1]

    def split_at_stop(self, text: str, lone: str = "") -> tuple[str, str]:
        """What the model writes of a turn's end, and its stop token. One that `lone` repeats is none."""
        samples, form = self._samples, self.format
        markers = [marker for marker in self._atoms.markers(text) if marker[0] in samples.controls]
        if form.channels:
            markers = [
                marker for marker in markers if marker[0] not in form.channels.end + form.channels.start
            ]
        # The token that ends the user's message ends the assistant's too.
        sure = [m for m in markers if m[0] in (*samples.eos, *form.stops) or m[0] in self._header]
        last = [m for m in markers[-1:] if lone.count(m[0]) < 2 and not text[m.end() :].strip()]
        stop = next(iter(sure + last), None)
        return (text[: stop.start()], stop[0]) if stop else (text, "")

    def _around_thought(self) -> Pair:
        """What stands before the reasoning, and between it and the answer or the first call."""
        before, _, after = self._thought.partition(THOUGHT)
        return before, re.split(f"{ANSWER.content}|{NAMES[0]}", after)[0]

    def _with_channels(self) -> ChatFormat | None:
        """If the turn's own header comes again after the reasoning."""
        atoms, (before, between) = self._atoms, self._around_thought()
        end, rest = atoms.after_first_marker(between)
        # Some prompts leave it to the model to start its first message.
        for header in self._header, atoms.split_start(before, self._before_answer)[0]:
            for marker in atoms.markers(header):
                start, answer = atoms.split_start(rest, header[marker.start() :])
                if atoms.of(start) == atoms.of(header[marker.start() :]) and ANSWER.content in self._thought:
                    opener = atoms.split_start(before, header)[1]
                    if opener.strip() and answer.strip():
                        header_end = atoms.split_end(opener, answer)[1].strip()
                        channels = Channels(end.strip(), start, header_end)
                        return replace(
                            _PLAIN, reasoning=(opener, end), answer=(answer, end), channels=channels
                        )
        return None

    def _with_markers(self) -> ChatFormat:
        pair = self._rendered_markers() or self._markers_in_prompts() or self._markers_in_history()
        pair = pair or self._markers_in_source()
        if not pair or (pair[0].strip(), pair[1].strip()) == _PLAIN.reasoning:
            return _PLAIN
        return replace(_PLAIN, reasoning=(pair[0].lstrip(), pair[1].strip()))

    def _rendered_markers(self) -> Pair | None:
        before, between = self._around_thought()
        # Only the prompt may have it. Or every turn does, so that it was taken for a part of the header.
        openers = (
            self.turn(before),
            self.turn(self._samples.prompt()),
            self._atoms.before_last_marker(before)[1],
        )
        opener = next(filter(str.strip, openers), "")
        # What follows the closer belongs to the call, or to the answer's wrapper.
        closer, rest = self._atoms.after_first_marker(between)
        if (ANSWER.content in self._thought and not self._atoms.markers(rest)) or self._is_one_closer(
            opener, between
        ):
            closer = between
        return (opener, closer) if opener.strip() and closer.strip() else None

    def _is_one_closer(self, opener: str, between: str) -> bool:
        """A closer may be made of as many markers as its opener."""
        count = len(self._atoms.markers(between))
        return ANSWER.content in self._thought and count == len(self._atoms.markers(opener))

    def _markers_in_prompts(self) -> Pair | None:
        """With thinking on a prompt may open it, and with thinking off close it or hold an empty thought."""
        on, off = self.turn(self._samples.prompt()), self.turn(self._samples.prompt(False))
        for text in off, self._samples.prompt(False)[len(self._atoms.before_last_marker(self._header)[0]) :]:
            opener, closer = self._atoms.before_last_marker(text)
            if closer.strip() and closer.strip() == _closer_of(opener):
                return opener, closer
        opener, closer = self._atoms.before_last_marker(off)
        if is_distinct(closer) and on != off and is_distinct(opener := opener.strip() or on.strip()):
            return (opener, closer) if opener != closer.strip() else None
        return opened_thought(self._samples, self._samples.switches.variables(True))

    def _markers_in_source(self) -> Pair | None:
        """A pair that the template mentions, or that the tokenizer has tokens for."""
        samples = self._samples
        mentioned = [marker[0] for marker in self._atoms.markers(samples.source)]
        for markers in mentioned, sorted(samples.added):
            openers = [*filter(_OF_THINKING.search, markers), *known.REASONING]
            for opener in sorted(openers, key=lambda opener: opener != _PLAIN.think_open):
                if (closer := _closer_of(opener)) in markers:
                    return opener, closer
        return None

    def _markers_in_history(self) -> Pair | None:
        """A template may drop all that comes before the closer from earlier turns."""
        mentioned = dict.fromkeys(marker[0] for marker in self._atoms.markers(self._samples.source))
        closer = next(filter(self._drops, mentioned), "")
        opener = self.turn(self._samples.prompt()).strip() or (
            closer.replace("/", "", 1) if "/" in closer else ""
        )
        return (opener, closer) if opener and closer else None

    def _drops(self, closer: str) -> bool:
        text = self._samples.earlier_turn(replace(ANSWER, content=f"{THOUGHT}{closer}{ANSWER.content}"))
        return ANSWER.content in text and THOUGHT not in text

    def _with_wrapper(self, form: ChatFormat, after_answer: str) -> tuple[ChatFormat, str]:
        """Also returns what follows the wrapper."""
        samples = self._samples
        before = self.turn(self._before_answer).rpartition(form.think_close)[2]
        if opener := before.lstrip().removeprefix(form.think_open).lstrip():
            closer, rest = self._atoms.after_first_marker(after_answer)
            if closer.strip() in samples.eos or not (is_distinct(closer) and is_distinct(opener)):
                closer, rest = "", after_answer
            return replace(form, answer=(opener, closer.strip())), rest
        asked = rendered(samples.template, [QUESTION], variables=samples.switches.variables(True))
        wrapper = next((pair for pair in known.WRAPPERS.items() if pair[0] in asked), form.answer)
        return replace(form, answer=wrapper), after_answer


def opened_thought(samples: Samples, variables: dict[str, Any]) -> Pair | None:
    """The markers of the thought that a prompt with these variables opens, if it ends in one."""
    opener = samples.atoms.before_last_marker(samples.prompt_with(variables))[1]
    return (opener, closer) if _OF_THINKING.search(opener) and (closer := _closer_of(opener)) else None


def _closer_of(opener: str) -> str:
    """As XML would close it, if no other is known."""
    opener = opener.strip()
    pairs = {start.strip(): end for start, end in known.REASONING.items()}
    return pairs.get(opener) or (
        f"{opener[0]}/{opener[1:]}" if is_distinct(opener) and "/" not in opener else ""
    )
