"""Settings of the decoder's token rules."""

from typing import Annotated

from msgspec import Meta, Struct

from weir_protocol.guards import GUARD_NAMES, ActiveGuards, GuardLevel
from weir_protocol.options import Count, Options, Positive, Share

Copies = Annotated[int, Meta(ge=2)]


class RuleSettings(Struct, frozen=True, kw_only=True):
    guards: Annotated[
        GuardLevel | bool, Meta(description="The loop guards' level: `safe`, `eager`, or `false` for none.")
    ] = "safe"
    disabled_guards: Annotated[
        str, Meta(description="Guards that never act, by name, with commas between.")
    ] = ""
    cycle_span: Annotated[
        int, Meta(ge=16, le=65536, description="An exact cycle of this many tokens ends the turn.")
    ] = 8192
    stale_thinking_bytes: Annotated[
        Positive, Meta(description="Thinking is closed after about this many bytes that say nothing new.")
    ] = 6000
    cycle_prose_span: Annotated[
        Positive,
        Meta(description="In thinking or at `eager`, an exact cycle in prose is a loop at this many tokens."),
    ] = 1536
    cycle_data_span: Annotated[Positive, Meta(description="The same, in code, a table or data.")] = 2048
    cycle_calls: Annotated[
        int, Meta(ge=3, le=1024, description="At `eager`, this many calls in an exact cycle are a loop.")
    ] = 32
    max_rollbacks: Annotated[Count, Meta(description="Rollbacks before a loop ends the turn.")] = 2
    answer_after_thinking: Annotated[
        bool, Meta(description="If a turn would end in thinking with no answer, close thinking and go on.")
    ] = True

    held_eos_limit: Annotated[
        Positive,
        Meta(description="If the sampler gives a suppressed EOS this many times in a row, the turn ends."),
    ] = 16

    steering: Annotated[bool, Meta(description="Steer thinking; off, stray think markers stay text.")] = True
    think_marker_ends_turn: Annotated[
        bool, Meta(description="With thinking off, a think marker ends the turn.")
    ] = False
    think_skip_limit: Annotated[
        Positive, Meta(description="This many stray `</think>` in a row end the turn.")
    ] = 50
    effort_minimal: Annotated[Count, Meta(description="The thinking budget at effort `minimal`.")] = 256
    effort_low: Annotated[Count, Meta(description="The thinking budget at effort `low`.")] = 1024
    effort_medium: Annotated[Count, Meta(description="The thinking budget at effort `medium`.")] = 4096
    effort_high: Annotated[Count, Meta(description="The thinking budget at effort `high`.")] = 16384
    think_share: Annotated[
        Share, Meta(description="The share of `max_tokens` after which thinking is closed.")
    ] = 0.9
    close_wait: Annotated[
        Count, Meta(description="Tokens for which a forced `</think>` waits for a sentence's end.")
    ] = 64
    close_wait_share: Annotated[
        Share, Meta(description="The share of the tokens left that this wait may use.")
    ] = 0.5
    spontaneous_budget: Annotated[Count, Meta(description="The budget of thinking not asked for.")] = 256
    spontaneous_halvings: Annotated[
        Count, Meta(description="How many earlier think loops each halve that budget.")
    ] = 4
    spontaneous_floor: Annotated[Count, Meta(description="The least that halving leaves.")] = 8

    think_loop_after: Annotated[Count, Meta(description="Thinking tokens before the first loop check.")] = 48
    think_loop_stride: Annotated[Positive, Meta(description="Thinking tokens between loop checks.")] = 8
    think_loop_min_period: Annotated[Positive, Meta(description="A think loop's shortest period.")] = 4
    think_loop_max_period: Annotated[Count, Meta(description="A think loop's longest period.")] = 256
    think_loop_copies: Annotated[Copies, Meta(description="Exact copies that make a think loop.")] = 3
    confident_run: Annotated[
        Count, Meta(description="This many sure tokens in a row close thinking; 0 is off, and try 30.")
    ] = 0
    confident_probability: Annotated[Share, Meta(description="The probability of a sure token.")] = 0.95
    confident_after: Annotated[Count, Meta(description="Thinking tokens before sure ones count.")] = 400

    required_call_tokens: Annotated[Count, Meta(description="No effect: a required call is enforced.")] = 512
    tool_reopen_cap: Annotated[
        Positive, Meta(description="This many calls opened since the last new one end the turn.")
    ] = 8
    repeated_call_wait: Annotated[
        Count, Meta(description="Tokens outside any call after which a withheld repeat is sent.")
    ] = 64
    inter_tool_prose: Annotated[
        Positive, Meta(description="This many tokens of text after a call count as a loop.")
    ] = 3072

    json_whitespace: Annotated[
        Count, Meta(description="The most white space that a grammar allows between JSON tokens.")
    ] = 24
    closing_bytes: Annotated[
        Count, Meta(description="The longest ending that closes JSON at `max_tokens`.")
    ] = 256

    loop_stride: Annotated[Positive, Meta(description="Answer tokens between loop checks.")] = 8
    loop_max_period: Annotated[Count, Meta(description="A loop's longest period, in tokens.")] = 256
    loop_copies: Annotated[Copies, Meta(description="Exact copies that make a loop.")] = 3
    loop_numbered_copies: Annotated[
        Copies, Meta(description="Copies that make a loop where only a list's numbers change.")
    ] = 4
    loop_varied_copies: Annotated[
        Copies, Meta(description="Copies that make a loop where each brings a new word or number.")
    ] = 8
    loop_prose_span: Annotated[Positive, Meta(description="The fewest tokens of a loop in prose.")] = 48
    loop_data_span: Annotated[
        Positive, Meta(description="The fewest tokens of a loop in code, a table or data.")
    ] = 1024
    loop_block_tokens: Annotated[
        Positive, Meta(description="The fewest tokens of a block of code, set off by a blank line.")
    ] = 16
    loop_block_copies: Annotated[
        Copies, Meta(description="Exact copies of such a block that make a loop.")
    ] = 5
    loop_block_span: Annotated[Positive, Meta(description="The fewest tokens of a loop of such blocks.")] = (
        192
    )
    loop_data_share: Annotated[
        Share, Meta(description="Text with this share of numbers and symbols is data, not prose.")
    ] = 0.15
    loop_sentence_reach: Annotated[
        Count, Meta(description="A sentence is withheld while it repeats text this many tokens back.")
    ] = 64
    loop_lookahead: Annotated[
        Count, Meta(description="Withhold from this many tokens, or one period, before a loop would fire.")
    ] = 32
    loop_blank_bytes: Annotated[Positive, Meta(description="This much white space is a loop.")] = 256
    fuzzy_min_window: Annotated[Positive, Meta(description="A fuzzy loop's shortest window.")] = 15
    fuzzy_max_window: Annotated[Count, Meta(description="A fuzzy loop's longest window; 0 is off.")] = 40
    fuzzy_copies: Annotated[Copies, Meta(description="Adjacent windows that make a fuzzy loop.")] = 3
    fuzzy_tokens_per_change: Annotated[
        Positive, Meta(description="Neighbouring windows may differ in one place for this many tokens.")
    ] = 12

    def __post_init__(self) -> None:
        if unknown := self._disabled().difference(GUARD_NAMES):
            raise ValueError(f"disabled_guards: {min(unknown)!r} is not one of {', '.join(GUARD_NAMES)}")

    def guards_for(self, options: Options) -> ActiveGuards:
        level = self.guards if options.guards is True else options.guards
        if not level or not options.loop_guards:
            return ActiveGuards(None, self._disabled())
        return ActiveGuards("safe" if level is True else level, self._disabled())

    def _disabled(self) -> frozenset[str]:
        return frozenset(self.disabled_guards.replace(",", " ").split())
