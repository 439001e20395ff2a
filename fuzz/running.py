"""Runs a case through postprocess."""

from collections.abc import Sequence

from fuzz.cases import Case
from harness.stages import chunk_per_token, header_for, one_chunk, postprocess
from weir_protocol.deltas import Delta
from weir_protocol.frames import Ending, StreamHeader
from weir_protocol.settings import Settings


def streamed(case: Case) -> list[Delta]:
    return postprocess(_header(case), chunk_per_token(case.tokens, _ending(case)))


def at_once(case: Case, tokens: Sequence[bytes]) -> list[Delta]:
    return postprocess(_header(case), one_chunk(tokens, _ending(case)))


def _header(case: Case) -> StreamHeader:
    return header_for(case.options, case.parser_config, Settings(stages=case.settings))


def _ending(case: Case) -> Ending:
    return Ending(case.cause, max(len(case.output) - case.surplus, 0))
