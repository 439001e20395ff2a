"""The format of a request whose template variables change how the model is to write."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from weir_decoder.prompt.learning.layout import opened_thought
from weir_decoder.prompt.learning.samples import ONE_ARGUMENT, Samples
from weir_decoder.vocabulary import is_markup
from weir_formats.chat_format import ChatFormat

# A format, and why its calls cannot be read, if so.
Variant = tuple[ChatFormat, str]
# An option is a word, a number or a flag. Longer values are content, such as a system prompt.
_LONGEST_OPTION = 64
_CACHED = 64


class Variants:
    """`relearn` learns from other samples. Without it the calls never vary. Safe to share between threads."""

    def __init__(
        self, samples: Samples, default: Variant, relearn: Callable[[Samples], Variant] | None
    ) -> None:
        self._samples, self._default, self._relearn = samples, default, relearn
        self._names = samples.switches.names
        self._for_options = lru_cache(_CACHED)(self._learn)
        # By the template's sample of a call, since most options leave that as it is.
        self._by_sample = {self._call_in(samples): default}
        efforts = [word for words in samples.switches.efforts.values() for word in words]
        forms = [self._with_thought(default[0], samples.switches.variables(True, word)) for word in efforts]
        # Of the default format and of each effort's. Control tokens outside these add no text to an output.
        self.markers = default[0].markers.union(*(form.markers for form in forms))

    def under(self, variables: Mapping[str, Any]) -> Variant:
        options = [
            (name, value)
            for name, value in variables.items()
            if name in self._names and isinstance(value, str | int) and len(str(value)) <= _LONGEST_OPTION
        ]
        return self._for_options(tuple(sorted(options))) if options else self._default

    def _learn(self, options: tuple[tuple[str, Any], ...]) -> Variant:
        form, problem = self._calls_under(self._samples.under(dict(options)))
        return self._with_thought(form, dict(options)), problem

    def _calls_under(self, samples: Samples) -> Variant:
        # A template that raises will tell the client why when the prompt is rendered.
        if not (self._relearn and (sample := self._call_in(samples))):
            return self._default
        if known := self._by_sample.get(sample):
            return known
        learned, problem = self._relearn(samples)
        form = replace(self._default[0], name=learned.name, calls=learned.calls)
        new = form.markers - self.markers
        if unseen := [t for t in samples.controls if is_markup(t, new) and not is_markup(t, self.markers)]:
            problem = f"with these template variables, calls need the control token {unseen[0]}"
        if len(self._by_sample) < _CACHED:
            self._by_sample[sample] = form, problem
        return form, problem

    def _with_thought(self, form: ChatFormat, variables: dict[str, Any]) -> ChatFormat:
        if form.channels or not (pair := opened_thought(self._samples, variables)):
            return form
        opener, closer = pair
        # A marker that merely speaks of thinking, such as `<|no_think|>`, opens nothing.
        is_pair = opener.startswith(form.think_open[:-1]) or closer in self._samples.added
        if not is_pair or form.think_open in opener:
            return form
        # The model sees the usual closer in its earlier turns, and may write that.
        return replace(form, reasoning=pair, other_think_closers=(form.think_close,))

    @staticmethod
    def _call_in(samples: Samples) -> str:
        return samples.last_turn(samples.calling(ONE_ARGUMENT))
