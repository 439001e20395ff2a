"""Postprocess alone, on tokens that the decoder would have sent. It needs no tokenizer."""

from collections.abc import Iterable, Iterator, Sequence

from weir_formats.parser_config import ParserConfig
from weir_postprocess.choice import ChoiceProcessor
from weir_protocol.deltas import Delta
from weir_protocol.frames import Ending, StreamHeader, TokenChunk
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings import Settings


def header_for(options: Options, parser_config: ParserConfig | None, settings: Settings) -> StreamHeader:
    """The header of a request whose prompt is one token."""
    return StreamHeader(
        Request(options=options),
        parser_config,
        settings.stages,
        prompt_tokens=1,
        guards=settings.rules.guards_for(options),
    )


def postprocess(header: StreamHeader, chunks: Iterable[TokenChunk]) -> list[Delta]:
    processor = ChoiceProcessor(header, 0)
    return [delta for chunk in chunks for delta in processor.feed(chunk)]


def one_chunk(texts: Sequence[bytes], ending: Ending) -> list[TokenChunk]:
    """A token's id is its place in the output."""
    return [TokenChunk(0, list(range(len(texts))), list(texts), ending=ending)]


def chunk_per_token(texts: Sequence[bytes], ending: Ending) -> Iterator[TokenChunk]:
    """The tokens that reach past the ending's offset come with the ending, as the decoder sends them."""
    sent = size = 0
    while sent < len(texts) and (size := size + len(texts[sent])) <= ending.offset:
        yield TokenChunk(0, [sent], [texts[sent]])
        sent += 1
    yield TokenChunk(0, list(range(sent, len(texts))), list(texts[sent:]), ending=ending)
