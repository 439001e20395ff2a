"""Two guards against prose that goes in circles. Code, tables and data repeat by nature."""

import re
from collections import deque
from itertools import pairwise

from weir_formats.spans import Kind
from weir_postprocess.stage import CONTENT, Stage, StageContext
from weir_protocol.settings.stages import StageSettings

_SENTENCE_END = re.compile(r"[\n。！？]|[.!?] ")
# Chinese and Japanese have no spaces, so each character is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
_LAID_OUT = re.compile(r"\s\s|[>#] |[\t|\"']")
# A list may well be given again in another order, so only the line guard reads bullets.
_BULLETS = ("- ", "* ", "+ ", "• ")
_DATA = re.compile(r"[{}\[\]=|<>_\\\t]|[,;]\S|\w\(|\S   ")


def _is_prose(text: str) -> bool:
    letters = sum(map(str.isalpha, text))
    return 2 * letters > len(text) and not _DATA.search(text)


class _Lines:
    def __init__(self, settings: StageSettings) -> None:
        self._settings = settings
        self._last = ""
        self._count = 0

    def loops(self, line: str, prose: bool) -> bool:
        if line := line.strip():
            self._count = self._count + 1 if line == self._last and prose else 1
            self._last = line
        return (
            self._count == self._settings.line_loop_count
            and len(line.encode()) > self._settings.line_loop_bytes
            and _is_prose(line)
        )


class _Sentences:
    def __init__(self, settings: StageSettings) -> None:
        self._settings = settings
        # Each sentence's word pairs, the newest first.
        self._recent: deque[set[tuple[str, str]]] = deque(maxlen=settings.semantic_loop_window)
        self._streak = 0

    def loops(self, sentence: str, prose: bool) -> bool:
        settings = self._settings
        words = _WORD.findall(sentence.lower())
        if not words:
            return False
        pairs = set(pairwise(words if len(words) > 1 else ["", *words]))
        if not prose or pairs.difference(*self._recent):
            self._streak = 0
        elif len(words) < settings.semantic_loop_words:
            return False
        else:
            least = settings.semantic_loop_overlap * len(pairs)
            alike = [len(pairs & earlier) >= least for earlier in self._recent]
            # A passage said twice is a quotation or a refrain. A loop repeats its own repeats.
            circling = any(alike[: self._streak])
            self._streak = self._streak + 1 if any(alike) and _is_prose(sentence) else 0
            if circling and self._streak >= settings.semantic_loop_sentences > 0:
                return True
        self._recent.appendleft(pairs)
        return False


class TextLoops(Stage):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._lines = _Lines(context.settings)
        self._sentences = _Sentences(context.settings)
        # The line's finished sentences, and the parts of the one under way.
        self._line: list[str] = []
        self._sentence: list[str] = []
        self._stop = ""

    def wanted(self) -> bool:
        return self.context.guards.level == "eager" and not self.context.parser_config.json_answer

    def push(self, kind: Kind, text: str, code: bool = False) -> None:
        if kind is CONTENT:
            # The stop that a space here would complete may have come already.
            padded, start = self._stop + text, len(self._stop)
            self._stop = text[-1] if text[-1] in ".!?" else ""
            end = 0
            while match := _SENTENCE_END.search(padded, end):
                end = match.end()
                part, start = padded[start:end], end
                self.next.push(kind, part, code)
                self._sentence.append(part)
                self._end_sentence(code)
            text = padded[start:]
            if not text:
                return
            self._sentence.append(text)
        elif kind is Kind.CALL_START:
            # The same words before each of several calls are no loop.
            self._lines = _Lines(self.context.settings)
            self._sentences = _Sentences(self.context.settings)
        self.next.push(kind, text, code)

    def _end_sentence(self, code: bool) -> None:
        sentence = "".join(self._sentence)
        self._sentence.clear()
        self._line.append(sentence)
        prose = not code and not _LAID_OUT.match(self._line[0])
        in_list = self._line[0].startswith(_BULLETS)
        if sentence.endswith("\n"):
            line = "".join(self._line)
            self._line.clear()
            if self._lines.loops(line, prose) and self.context.guards.when_eager("line_loop"):
                raise self.cut("line_loop")
        if self._sentences.loops(sentence, prose and not in_list) and self.context.guards.when_eager(
            "semantic_loop"
        ):
            raise self.cut("semantic_loop")
