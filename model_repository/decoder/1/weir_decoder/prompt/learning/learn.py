"""From a tokenizer and the operator's settings to the format that Weir reads."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from weir_decoder.prompt.learning import known, proof
from weir_decoder.prompt.learning.calls import CallSamples
from weir_decoder.prompt.learning.layout import Layout
from weir_decoder.prompt.learning.samples import ONE_ARGUMENT, Samples
from weir_decoder.prompt.learning.variants import Variants
from weir_decoder.prompt.probes import ANSWER, IDS, NAMES, QUESTION, THOUGHT, rendered, tool_for
from weir_decoder.prompt.switches import Switches
from weir_decoder.prompt.template import Template, read_text
from weir_formats.chat_format import Calls, ChatFormat
from weir_formats.dialects import DialectName
from weir_protocol.errors import WeirError

# How far the template goes along with the format's calls: it writes them, only asks for them, or neither.
Support = Literal["writes", "asks", "none"]


class Learned(NamedTuple):
    template: Template
    switches: Switches
    format: ChatFormat
    support: Support
    # The template shows earlier reasoning somewhere.
    reasoning: bool
    # Why calls cannot be read, if so.
    problem: str = ""
    # None for a format that the operator gave.
    variants: Variants | None = None

    @property
    def markers(self) -> frozenset[str]:
        """Of every format that a request may get."""
        return self.variants.markers if self.variants else self.format.markers

    def under(self, variables: Mapping[str, Any]) -> "Learned":
        """For a request with these template variables."""
        if not self.variants:
            return self
        form, problem = self.variants.under(variables)
        return self._replace(format=form, problem=problem)


def read_format(path: str) -> ChatFormat:
    try:
        return msgspec.json.decode(read_text(path, "chat_format"), type=ChatFormat)
    except (msgspec.DecodeError, RecursionError) as error:
        raise WeirError(
            f"{path} is no format as `weir inspect --json` prints it: {error}", "chat_format"
        ) from None


def learn(
    tokenizer: Any, eos: Collection[str], dialect: DialectName | None, given: ChatFormat | None
) -> Learned:
    """`eos` is the checkpoint's. A `given` format replaces the learned one, and a `dialect` its calls."""
    learner = _Learner(Samples(tokenizer, eos))
    samples, problem = learner.samples, ""
    if given or dialect:
        form = given or learner.layout.format
        form = learner.with_dialect(form, dialect) if dialect else form
        support = learner.support_for(form, trusted=not dialect)
    elif samples.has_calls:
        form, problem = learner.proven()
        support = "none" if problem else "writes"
    else:
        form, support = learner.unwritten()
        problem = samples.why_no_calls() if support == "none" else ""
    if support == "writes" and not given:
        form = learner.with_ids(form)
    relearn = _relearned if samples.has_calls and not dialect else None
    variants = None if given else Variants(samples, (form, problem), relearn)
    return Learned(
        samples.template, samples.switches, form, support, samples.has_reasoning, problem, variants
    )


def _relearned(samples: Samples) -> tuple[ChatFormat, str]:
    learner = _Learner(samples)
    form, problem = learner.proven()
    return form if problem else learner.with_ids(form), problem


class _Learner:
    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self.layout = Layout(samples)
        self._calls = CallSamples(samples, self.layout) if samples.has_calls else None
        tools = [*map(tool_for, samples.calling(ONE_ARGUMENT).calls)]
        self._described = rendered(samples.template, [QUESTION], tools)

    def proven(self) -> tuple[ChatFormat, str]:
        """The first format that reads the template's turns, or the reason why none does."""
        assert self._calls
        form = self.layout.format
        form = replace(form, stops=tuple(dict.fromkeys(filter(None, (*form.stops, self._calls.stop)))))
        problem = ""
        for name, calls in self._calls.candidates():
            if not (problem := self._misread_calls(candidate := replace(form, name=name, calls=calls))):
                return candidate, self._misread_answer(candidate)
        return self.with_dialect(form, "hermes"), problem

    def unwritten(self) -> tuple[ChatFormat, Support]:
        """For a template that writes no calls."""
        offered = NAMES[0] in self._described
        if offered and (calls := known.calls_asked_for(" ".join([self._described, *self.samples.added]))):
            return replace(self.layout.format, calls=calls), "asks"
        form = self.with_dialect(
            self.layout.format, known.dialect_named_in(self.samples.source + self._described)
        )
        return form, self.support_for(form, trusted=False)

    def with_ids(self, form: ChatFormat) -> ChatFormat:
        id_form, restart = self.samples.id_scheme()
        length = 0 if self.samples.takes_any_id() else len(IDS[0])
        return replace(
            form, calls=replace(form.calls, id_form=id_form, ids_restart=restart, id_length=length)
        )

    def with_dialect(self, form: ChatFormat, name: DialectName) -> ChatFormat:
        calls = known.dialect_calls(name, self.samples.source + self._described)
        # With channels, a call that the template does not know stands in the answer.
        return replace(form, name=name, calls=replace(calls, header=form.answer[0] if form.channels else ""))

    def support_for(self, form: ChatFormat, trusted: bool) -> Support:
        """A `trusted` format needs no proof: it is enough that the template uses its opener."""
        if self._calls:
            used = trusted and _opener_in(form.calls, self._calls.text(ONE_ARGUMENT))
            return "writes" if used or not self._misread_calls(form) else "none"
        named = trusted or form.name == known.dialect_named_in(self.samples.source + self._described)
        return "asks" if named and _opener_in(form.calls, self._described) else "none"

    def _misread_calls(self, form: ChatFormat) -> str:
        assert self._calls
        first, second = proof.ARGUMENTS
        for turn in [(first, second)] if self._calls.parallel else [(first,), (second,)]:
            if problem := proof.misread_calls(
                form, self._calls.text(*turn), self.samples.calling(*turn).calls
            ):
                return problem
        return ""

    def _misread_answer(self, form: ChatFormat) -> str:
        text = self.layout.turn(self.samples.last_turn(replace(ANSWER, reasoning=THOUGHT)))
        before, found, after = text.partition(ANSWER.content)
        if not found:
            return ""
        if THOUGHT not in before:
            before = (
                before.rpartition(form.think_close)[2]
                if form.think_close in before
                else before.replace(form.think_open, "")
            )
        elif form.think_open not in before:
            before = form.think_open + before
        text = before + found + self.layout.split_at_stop(after)[0]
        return proof.misread_answer(form, text, THOUGHT * (THOUGHT in text), ANSWER.content)


def _opener_in(calls: Calls, text: str) -> bool:
    return calls.bare or calls.openers[0] in text
