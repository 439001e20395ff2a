"""Which rules a choice has, in the order in which they judge a token."""

from weir_decoder.rules.answer import AnswerAfterThinking
from weir_decoder.rules.answer_form import AnswerForm, FinishedAnswer
from weir_decoder.rules.call_checks import CheckCalls
from weir_decoder.rules.calls import LastCall, ProseAfterCall, RepeatedCalls, ToolResponse
from weir_decoder.rules.cycles import CallCycle, LongCycle, TokenCycle
from weir_decoder.rules.endings import MaxTokens, MinTokens
from weir_decoder.rules.loops import BlankRun, RepeatedSentence, RepeatedText
from weir_decoder.rules.novelty import StaleThinking
from weir_decoder.rules.rule import Rule, RuleSetup
from weir_decoder.rules.thinking import (
    NoMoreThinking,
    NoReopening,
    StrayCloses,
    ThinkBudget,
    ThinkLoop,
    UnwantedThinking,
)
from weir_decoder.rules.tokens import AllowedTokens, BadWords, Bans
from weir_formats.parser_config import ParserConfig
from weir_protocol.options import NamedTool


def ordered_rules(
    setup: RuleSetup,
    parser_config: ParserConfig | None,
    grammar: AnswerForm | None,
    calls: CheckCalls | None,
    budget: MaxTokens,
    bans: Bans | None,
) -> list[Rule]:
    """A halt and an EOS are decided before any of these. The first verdict stands."""
    options = setup.options
    min_tokens = MinTokens(setup) if options.min_tokens else None
    finished = FinishedAnswer(setup, grammar) if grammar else None
    allowed = AllowedTokens(setup) if options.allowed_token_ids else None
    bad_words = BadWords(setup, bans) if options.bad_words else None
    if parser_config is None:
        return [rule for rule in (min_tokens, allowed, bad_words, grammar, budget, finished) if rule]

    form, steering = parser_config.chat_format, parser_config.steering
    tools, guards = bool(options.callable_tools), setup.guards
    # With channels, the reasoning's markers are made of tokens that every message needs.
    own_markers = steering and not form.channels
    no_thinking = own_markers and not parser_config.thinking and setup.settings.think_marker_ends_turn
    # A request that describes its own loops has them sought at either level.
    own_pattern = bool(options.repetition_detection and options.repetition_detection.max_pattern_size)
    sought = guards.at_any_level if own_pattern else guards.when_eager
    repeats = sought("content_loop") or guards.when_eager("fuzzy_repetition")
    thinking = ThinkBudget(setup, parser_config)
    many_calls = tools and options.parallel_tool_calls and not isinstance(options.tool_choice, NamedTool)
    rules = [
        grammar,
        calls,
        AnswerAfterThinking(setup, parser_config, thinking) if setup.settings.answer_after_thinking else None,
        ToolResponse(setup) if guards.always("tool_response") else None,
        min_tokens,
        allowed,
        bad_words,
        UnwantedThinking(setup) if no_thinking else None,
        StrayCloses(setup) if steering and guards.always("think_skip") else None,
        NoReopening(setup, form, thinking) if own_markers else None,
        NoMoreThinking(setup, parser_config, thinking) if steering and form.channels else None,
        thinking,
        ThinkLoop(setup, thinking) if steering and sought("think_loop") else None,
        StaleThinking(setup, thinking) if guards.at_any_level("think_loop") else None,
        RepeatedCalls(setup) if tools and guards.when_eager("tool_reopen_cap") else None,
        CallCycle(setup) if guards.when_eager("tool_reopen_cap") else None,
        LastCall(setup, parser_config) if not many_calls else None,
        ProseAfterCall(setup) if tools and guards.when_eager("inter_tool_prose") else None,
        budget,
        finished,
        BlankRun(setup, grammar) if guards.when_eager("content_loop") else None,
        RepeatedText(setup, grammar) if repeats else None,
        RepeatedSentence(setup, grammar) if repeats else None,
        TokenCycle(setup, thinking) if guards.level else None,
        LongCycle(setup, thinking, budget) if guards.at_any_level("content_loop") else None,
    ]
    return [rule for rule in rules if rule]
