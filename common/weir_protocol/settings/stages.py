"""Settings of the postprocess stages. They travel in a stream's first frame."""

from typing import Annotated

from msgspec import Meta, Struct


class StageSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    think_leak_openers: Annotated[
        int,
        Meta(ge=0, description="At `eager`, this many tool openers in reasoning end the turn; 0 is never."),
    ] = 1
    clean_reasoning: Annotated[
        bool, Meta(description="Remove echoed headers and lone or doubled role words from reasoning.")
    ] = True
    tool_call_cap: Annotated[int, Meta(ge=1, description="More calls than this end the turn.")] = 512
    suppress_streak: Annotated[
        int, Meta(ge=1, description="More hidden tokens in a row than this end the turn.")
    ] = 256
    drop_echoed_header: Annotated[
        bool, Meta(description="Drop an `assistant` line at the start of the answer.")
    ] = True
    drop_role_lines: Annotated[
        bool, Meta(description="Drop `user`, `assistant` or `tool` alone on any line of the answer.")
    ] = False
    line_loop_count: Annotated[
        int, Meta(ge=0, description="One line of prose this many times running ends the turn; 0 is off.")
    ] = 4
    line_loop_bytes: Annotated[
        int, Meta(ge=0, description="Only a line of more bytes than this can be a line loop.")
    ] = 15
    semantic_loop_sentences: Annotated[
        int, Meta(ge=0, description="This many repeated sentences in a row end the turn; 0 is off.")
    ] = 3
    semantic_loop_overlap: Annotated[
        float,
        Meta(gt=0, le=1, description="The share of its word pairs that a repeat has from one sentence."),
    ] = 0.55
    semantic_loop_window: Annotated[
        int, Meta(ge=1, description="How many earlier sentences a sentence is compared with.")
    ] = 16
    semantic_loop_words: Annotated[
        int, Meta(ge=1, description="A sentence of fewer words than this never counts as a repeat.")
    ] = 4
