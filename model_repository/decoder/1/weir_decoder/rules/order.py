"""Which rules a choice has, in the order in which they judge a token."""

from weir_decoder.rules.calls import (
    LastCall,
    NoCallInThinking,
    ProseAfterCall,
    RepeatedCalls,
    RequiredCall,
    ToolResponse,
)
from weir_decoder.rules.endings import MaxTokens, MinTokens
from weir_decoder.rules.grammar import FinishedGrammar, FollowGrammar
from weir_decoder.rules.loops import BlankRun, RepeatedSentence, RepeatedText
from weir_decoder.rules.rule import Rule, RuleSetup
from weir_decoder.rules.thinking import StrayCloses, ThinkBudget, ThinkLoop, ThinkMarkers, UnwantedThinking
from weir_protocol.frames import ParserConfig


def ordered_rules(
    setup: RuleSetup, parser_config: ParserConfig | None, grammar: FollowGrammar | None, budget: MaxTokens
) -> list[Rule]:
    """A halt and an EOS are decided before any of these. The first verdict stands."""
    options = setup.options
    min_tokens = MinTokens(setup) if options.min_tokens else None
    finished = FinishedGrammar(setup, grammar) if grammar else None
    if parser_config is None:
        return [rule for rule in (min_tokens, grammar, budget, finished) if rule]

    dialect, steering = parser_config.syntax, parser_config.steering
    tools, guards = bool(options.callable_tools), options.loop_guards
    no_thinking = steering and not parser_config.thinking and setup.settings.think_marker_ends_turn
    thinking = ThinkBudget(setup, parser_config)
    rules = [
        ToolResponse(setup),
        min_tokens,
        UnwantedThinking(setup) if no_thinking else None,
        StrayCloses(setup) if steering else None,
        ThinkMarkers(setup) if steering else None,
        NoCallInThinking(setup, dialect) if not (dialect.call_closes_thinking and tools) else None,
        grammar,
        thinking,
        ThinkLoop(setup, thinking) if steering and guards else None,
        RequiredCall(setup, dialect) if options.call_required and not grammar else None,
        RepeatedCalls(setup) if tools else None,
        LastCall(setup, dialect) if not (tools and options.parallel_tool_calls) else None,
        ProseAfterCall(setup) if tools and guards else None,
        budget,
        finished,
        BlankRun(setup, grammar) if guards else None,
        RepeatedText(setup, grammar) if guards else None,
        RepeatedSentence(setup, grammar) if guards else None,
    ]
    return [rule for rule in rules if rule]
