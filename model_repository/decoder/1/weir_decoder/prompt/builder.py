"""Builds a request's prompt."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from weir_decoder.prompt.calls import describe_tools
from weir_decoder.prompt.escaping import ControlEscaper, control_tokens, new_sentinel
from weir_decoder.prompt.length import check_length, too_long
from weir_decoder.prompt.messages import Message, read_messages
from weir_decoder.prompt.repairs import repair
from weir_decoder.prompt.template import Template, read_template
from weir_decoder.prompt.tokenizer import load_tokenizer
from weir_decoder.vocabulary import Vocabulary
from weir_protocol.errors import WeirError, checked
from weir_protocol.formats.dialects import THINK_CLOSE, THINK_OPEN, DialectName
from weir_protocol.frames import ParserConfig
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings import Settings

# Qwen, GLM and SmolLM3 read the first; DeepSeek reads the second.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# Appended to a tool's name, or to a message being continued, to find it in the template's output.
_TOOL_TRACER, _END_TRACER = new_sentinel(), new_sentinel()
# Each escape adds 31 characters, so a prompt with more escapes than this has its length checked first.
_MANY_ESCAPES = 20_000


class Prompt(NamedTuple):
    ids: list[int]
    text: str
    parser_config: ParserConfig | None


class PromptBuilder:
    """Safe to share between threads."""

    def __init__(self, settings: Settings, size: int | None, eos: Iterable[int]) -> None:
        tokenizer = load_tokenizer(settings.engine.model)
        self._max_values = settings.limits.max_json_values
        self._steering = settings.rules.steering
        self._template = template = _load_template(tokenizer, settings)
        self.dialect: DialectName = settings.server.dialect or "hermes"
        between_turns = opening = ""
        if isinstance(template, Template):
            self.dialect = template.dialect.name
            between_turns, opening = template.between_turns(), template.render([Message("user", "?")])
        tokens = control_tokens(tokenizer, between_turns + opening)
        # The tokens that end the assistant's turn and start the next one. Both count as EOS.
        turn_markers = sorted((text for text in tokens if text in between_turns), key=between_turns.find)[:2]
        self.vocabulary = Vocabulary(
            tokenizer, size or len(tokenizer), [*eos, *(tokens[text] for text in turn_markers)]
        )
        self._escaper = ControlEscaper(self.vocabulary, tokens)

    def build(self, request: Request, context: int | None = None) -> Prompt:
        """With a `context`, a prompt that is far longer is refused before it is tokenized."""
        if request.messages is not None:
            try:
                return self._chat(request.messages, request.options, context)
            except RecursionError:
                raise WeirError(
                    "a tool, call or template variable is nested too deeply", "messages"
                ) from None
        if request.token_ids:
            if context is not None and len(request.token_ids) > context:
                raise too_long(str(len(request.token_ids)), context, "prompt")
            return self._from_ids(request.token_ids)
        if request.text:
            check_length(request.text, self.vocabulary.tokenizer, context, "prompt")
            backend = self.vocabulary.tokenizer.backend_tokenizer
            if ids := backend.encode_batch_fast([request.text])[0].ids:
                return Prompt(ids, request.text, None)
        raise WeirError("is empty", "prompt")

    def _from_ids(self, ids: list[int]) -> Prompt:
        size = self.vocabulary.size
        if outside := [token for token in ids if not 0 <= token < size]:
            raise WeirError(f"token id {outside[0]} is outside the vocabulary (0 to {size - 1})", "prompt")
        return Prompt(list(ids), b"".join(map(self.vocabulary.spelling, ids)).decode(errors="replace"), None)

    def _chat(self, sent: list[Any], options: Options, context: int | None) -> Prompt:
        if isinstance(template := self._template, str):
            advice = "send a raw prompt, or start the server with --chat-template"
            raise WeirError(f"{template}; {advice}", "messages")
        messages = read_messages(sent, self._max_values)
        wanted = _thinking_wanted(options)
        prefill = None
        if options.continue_final_message:
            if messages[-1].role != "assistant" or messages[-1].calls:
                raise WeirError("the last message must be the assistant's text", "continue_final_message")
            prefill = messages[-1].content
        variables = _variables(options, wanted, template.reserved)
        escaped = self._escaped_text(template, messages, options, variables, context)
        marker = _last_think_marker(self._escaper.unescape(escaped), prefill or "")
        if marker == THINK_OPEN and wanted is False and not prefill:
            # Some templates open thinking whatever they are told.
            escaped, marker = f"{escaped}\n{THINK_CLOSE}\n\n", THINK_CLOSE
        parser_config = self._parser_config(options, wanted is not False, marker)
        return Prompt(self._escaper.encode(escaped), self._escaper.unescape(escaped), parser_config)

    def _escaped_text(
        self,
        template: Template,
        messages: list[Message],
        options: Options,
        variables: dict[str, Any],
        context: int | None,
    ) -> str:
        """The rendered, escaped prompt. Length is checked after rendering, since a template may drop text."""
        escaper, tokenizer = self._escaper, self.vocabulary.tokenizer
        escapes = escaper.count_escapes(
            msgspec.json.encode([messages, options.callable_tools, variables]).decode()
        )
        if escapes > _MANY_ESCAPES:
            check_length(
                self._render(template, messages, options, variables, None), tokenizer, context, "messages"
            )
        if escapes > self._max_values:
            why = f"over {self._max_values:,} characters could start a control token (max_json_values)"
            raise WeirError(why, "messages", "too_large")
        try:
            escaped = self._render(template, messages, options, variables, escaper)
        except WeirError as error:
            raise WeirError(escaper.unescape(error.message), error.param) from None
        if escapes <= _MANY_ESCAPES:
            check_length(escaper.unescape(escaped), tokenizer, context, "messages")
        return escaped

    def _render(
        self,
        template: Template,
        messages: list[Message],
        options: Options,
        variables: dict[str, Any],
        escaper: ControlEscaper | None,
    ) -> str:
        """The rendered prompt, with the client's text escaped if there is an `escaper`."""
        escape: Callable[[Any], Any] = escaper.escape if escaper else lambda value: value
        tools = msgspec.to_builtins(options.callable_tools)
        continuing = options.continue_final_message

        def render(given: list[dict[str, Any]], instructions: str) -> str:
            repaired = repair(messages, template.traits, template.dialect, instructions)
            escaped = [_escaped(message, escaper) if escaper else message for message in repaired]
            if continuing:
                escaped[-1] = replace(escaped[-1], content=escaped[-1].content + _END_TRACER)
            text = template.render(escaped, given, escape(variables), open_turn=not continuing)
            if continuing and _END_TRACER not in text:
                raise WeirError("the chat template drops the last message", "continue_final_message")
            return text.partition(_END_TRACER)[0]

        if tools and template.traits.tools:
            # A template may trip over an odd schema, or leave the tools out for some system messages.
            traced = escape(msgspec.to_builtins(options.callable_tools))
            traced[-1]["function"]["name"] += _TOOL_TRACER
            with suppress(WeirError):
                if _TOOL_TRACER in (text := render(traced, "")):
                    return text.replace(_TOOL_TRACER, "")
        return render([], describe_tools(tools, template.dialect) if tools else "")

    def _parser_config(self, options: Options, wanted: bool, marker: str | None) -> ParserConfig:
        dialect = self.dialect
        if replay := options.replay:
            dialect = replay.dialect or dialect
            if replay.starts_in_thinking:
                marker = THINK_OPEN
            elif replay.starts_in_thinking is False and marker == THINK_OPEN:
                marker = None
        return ParserConfig(
            dialect=dialect,
            thinking=wanted and marker != THINK_CLOSE,
            starts_in_thinking=marker == THINK_OPEN,
            steering=self._steering,
            json_answer=options.response_format is not None and options.response_format.type != "text",
        )


def _escaped(message: Message, escaper: ControlEscaper) -> Message:
    escaped = msgspec.convert(escaper.escape(msgspec.to_builtins(message)), Message)
    if message.role == "system":
        return replace(escaped, content=escaper.escape_switches(escaped.content))
    return escaped


def _load_template(tokenizer: Any, settings: Settings) -> Template | str:
    """The template, or the reason why chat is unavailable. Only a bad `chat_template` setting raises."""
    if path := settings.server.chat_template:
        tokenizer.chat_template = read_template(path)
    elif not tokenizer.chat_template:
        return "the model has no chat template"
    try:
        return Template(tokenizer, settings.server.dialect)
    except WeirError as error:
        if path:
            raise WeirError(f"{path}: {error.message}", "chat_template") from None
        return error.message


def _thinking_wanted(options: Options) -> bool | None:
    """Whether the request asks for thinking. None leaves it to the template's default."""
    if options.reasoning_effort == "none":
        return False
    for name in _THINKING_SWITCHES:
        if (value := options.chat_template_kwargs.get(name)) is not None:
            return checked(value, bool, f"chat_template_kwargs.{name}")
    return True if options.reasoning_effort or options.thinking_token_budget else None


def _variables(options: Options, thinking: bool | None, reserved: set[str]) -> dict[str, Any]:
    variables = {name: value for name, value in options.chat_template_kwargs.items() if value is not None}
    if taken := sorted(reserved & variables.keys()):
        raise WeirError("is the server's to set", f"chat_template_kwargs.{taken[0]}")
    return variables if thinking is None else variables | dict.fromkeys(_THINKING_SWITCHES, thinking)


def _last_think_marker(text: str, prefill: str) -> str | None:
    """The last `<think>` or `</think>` in the assistant turn that the model continues, if any."""
    if THINK_CLOSE in prefill:
        return (
            THINK_OPEN if prefill.rpartition(THINK_CLOSE)[2].lstrip().startswith(THINK_OPEN) else THINK_CLOSE
        )
    if prefill.lstrip().startswith(THINK_OPEN):
        return THINK_OPEN
    before = text.rstrip().removesuffix(prefill.strip()).rstrip()
    return next((marker for marker in (THINK_OPEN, THINK_CLOSE) if before.endswith(marker)), None)
