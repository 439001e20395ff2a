"""Decides on the markers in reasoning and in an answer, by the text around them."""

from weir_formats.arguments.tagged import value_ends
from weir_formats.declared import DeclaredTools
from weir_formats.parser_config import ParserConfig
from weir_formats.spans import Kind
from weir_formats.tracking import prose_markers, quoting
from weir_formats.tracking.call_starts import CallStarts
from weir_formats.tracking.headers import Headers
from weir_formats.tracking.lookahead import IN_PROSE, Lookahead, Spot
from weir_formats.tracking.markdown import CodeState
from weir_formats.tracking.mentions import INK, Place, Prose, stands_alone
from weir_formats.tracking.misspellings import misspelt_length
from weir_formats.tracking.modes import CALL_STARTS, TEXT, Check, Decision, Move, Table
from weir_formats.tracking.quotations import Quotation
from weir_formats.tracking.table import IMPLIED_OPENER

_OPENERS = (Check.BLOCK_OPENER, Check.PLAIN_OPENER, Check.BARE_CALL)
_BETWEEN_SENTENCES = (Place.START, Place.PUNCTUATION)
_POSSIBLE_CALL = Decision(notice=Kind.POSSIBLE_CALL)
ProseState = tuple[Prose, Quotation, frozenset[bytes], bool]


class ProseChecks:
    def __init__(
        self,
        config: ParserConfig,
        tools: DeclaredTools,
        table: Table,
        output: bytearray,
        starts: CallStarts,
        headers: Headers,
    ) -> None:
        self._tools, self._table, self._output = tools, table, output
        self._calls, self._json_answer = config.chat_format.calls, config.json_answer
        self._starts, self._headers = starts, headers
        self._prose, self._quotation = Prose(), Quotation()
        # The closers whose openers were mentioned.
        self._mentioned: frozenset[bytes] = frozenset()
        # Prose ended the last call and no closer did, so more of its arguments may follow.
        self.after_interrupted_call = False

    def save(self) -> ProseState:
        return self._prose, self._quotation, self._mentioned, self.after_interrupted_call

    def restore(self, state: ProseState) -> None:
        self._prose, self._quotation, self._mentioned, self.after_interrupted_call = state

    def restart(self) -> None:
        """A real marker has just been added to the output."""
        end = len(self._output)
        self._prose, self._quotation, self._mentioned = Prose(end, end, end), Quotation(end), frozenset()

    @property
    def at_line_start(self) -> bool:
        return len(self._output) == self._prose.start or self._output.endswith(b"\n")

    @property
    def in_quoted_call(self) -> bool:
        """As of the last marker. The call may have ended since."""
        return bool(self._quotation.call)

    def call_without_opener(self, spot: Spot, code: CodeState) -> bool:
        """At the start of a line, outside code."""
        if not self._starts.call_follows(spot.ahead()):
            return False
        self._quotation, _ = self._quotation.caught_up(self._output, code, self._table)
        return not self._quotation.mark

    def _unannounced_call(self, place: Place, spot: Spot, skip: int = 0) -> bool:
        """Whether a call starts here, in a format whose opener is absent or is ordinary text too."""
        start, end = self._prose.start, len(self._output)
        first = INK.search(self._output, start, min(end, start + value_ends.LOOKAHEAD))
        if not first and end - start > value_ends.LOOKAHEAD:
            return False
        if first:
            # Inside a sentence or a JSON answer, it is an example.
            glued = place is Place.GLUED and self._output[-1] in b".!?"
            if self._json_answer or first[0] in b"{[" or not (glued or place in _BETWEEN_SENTENCES):
                return False
        return self._starts.call_follows(spot.ahead(skip, value_ends.LOOKAHEAD), sure=True)

    def _call_starts_here(self, place: Place, spot: Spot) -> bool:
        ahead = spot.ahead()
        if not self._starts.call_follows(ahead):
            return False
        # In the middle of a sentence it is an example, unless it is laid out on lines as a real one is.
        in_sentence = (
            place is Place.WORD and not self._output.endswith((b": ", b"  ")) and self._output[-1:].isascii()
        )
        return not in_sentence or b"\n" in spot.data[spot.at : spot.at + ahead.position]

    def decide(self, move: Move, marker: bytes, spot: Spot, code: CodeState, thinking: bool) -> Decision:
        output = self._output
        ahead = spot.ahead(len(marker))
        if move.check is Check.THINK_CLOSER and prose_markers.alone_in_quotes(output, ahead):
            return TEXT
        # Otherwise only inline code keeps a thought from ending, so most are spared the scan.
        if move.check is Check.THINK_CLOSER and not (code.inline_ticks or self.in_quoted_call):
            return Decision(move)
        quotation, code = self._quotation.caught_up(output, code, self._table)
        place = self._place(move, code)
        if move.check is Check.THINK_CLOSER:
            # The last backtick may have closed code that began on an earlier line.
            width = code.inline_ticks if quotation.mark or place is Place.QUOTED else 0
            mentioned = width and prose_markers.ticks_close_on_this_line(ahead, width)
            decision = TEXT if mentioned else Decision(move)
        elif move.check is Check.ANSWER_CLOSER and ahead.at_eos():
            decision = Decision(move)
        elif not quoting.is_quoted(move, place, quotation, output, code):
            decision = self._unquoted(move, marker, place, spot)
        else:
            decision = TEXT
            # A quoted call that never ends must not hide a real one, so an opener in it starts another.
            if move.check in _OPENERS or not quotation.call:
                # Without the margin that a block quote gives each line.
                text = spot.data[spot.at : spot.at + IN_PROSE].replace(b"\n>", b"\n ")
                whole = Lookahead(text, 0, IN_PROSE, spot.natural_end)
                if (body := quoting.body_offset(move, marker, whole, self._starts)) is not None:
                    decision = self._quoted_call(move, place, quotation, code, thinking)
                    quotation = quotation.with_call(len(output) + body, code)
            if place is Place.QUOTED and not code.inside:
                quotation = quotation.to_end_of_line()
        self._quotation = quotation
        return decision._replace(code=code)

    def _quoted_call(
        self, move: Move, place: Place, quotation: Quotation, code: CodeState, thinking: bool
    ) -> Decision:
        """It is text, but a later stage may find that what seemed to quote it never closes."""
        if not self._tools.callable or move.check not in (*_OPENERS, Check.INNER_TAG):
            return TEXT
        if code.fenced:
            return _POSSIBLE_CALL if move.check is Check.BLOCK_OPENER and not thinking else TEXT
        certain = place is Place.QUOTED or quotation.is_certain(self._output)
        return TEXT if certain else Decision(notice=Kind.QUOTED_CALL)

    def _unquoted(self, move: Move, marker: bytes, place: Place, spot: Spot) -> Decision:
        ahead = spot.ahead(len(marker))
        if move.check is Check.NO_OPENER:
            return _POSSIBLE_CALL if self._call_starts_here(place, spot) else TEXT
        if move.check is Check.MISSPELT_OPENER:
            length = misspelt_length(marker, ahead, self._calls)
            ahead.run()
            return Decision(move, length) if length and self._starts.call_follows(ahead, sure=True) else TEXT
        if move.check is Check.MISSPELT_CLOSER:
            after_call = len(self._output) == self._prose.start > 0
            length = after_call and misspelt_length(marker, ahead, self._calls)
            return Decision(move, length) if length else TEXT
        if move.check is Check.BARE_CALL:
            return Decision(move if self._unannounced_call(place, spot) else None)
        if move.check is Check.PLAIN_OPENER:
            ahead.run()
            real = self._unannounced_call(place, spot, len(marker) + ahead.position)
            return Decision(move if real else None)
        if move.check is Check.ANSWER_CLOSER and self._headers.turn_goes_on(ahead):
            return Decision(move)
        if move.check in (Check.CLOSER, Check.ANSWER_CLOSER):
            if marker not in self._mentioned:
                return Decision(move if prose_markers.closer_is_real(place, ahead.rewind()) else None)
            self._mentioned -= {marker}
            return TEXT
        if move.check is Check.BLOCK_OPENER:
            real = prose_markers.opener_is_real(place, ahead) or self._starts.body_follows(ahead.rewind())
        elif move.check is Check.OPENER:
            real = prose_markers.opener_is_real(place, ahead)
        elif self._call_starts_here(place, spot):
            return Decision(move if move.kind is Kind.LEAK else IMPLIED_OPENER)
        else:
            real = self.after_interrupted_call or prose_markers.inner_tag_is_real(place, ahead, marker)
        if real:
            return Decision(move)
        if not stands_alone(ahead.rewind()):
            self._mentioned |= {move.closer.encode()}
        return TEXT

    def _place(self, move: Move, code: CodeState) -> Place:
        if code.inside:
            return Place.QUOTED if self._output.endswith(b"`") else Place.OPEN_QUOTE
        self._prose = prose = self._prose.caught_up(self._output)
        # For these the quotation decides, since a line's count of marks takes in those of its quoted calls.
        bears_on_calls = move.check in CALL_STARTS or move.to == "header"
        return (prose._replace(in_quote=False) if bears_on_calls else prose).place(self._output)
