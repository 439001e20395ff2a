"""The operator's defaults for what a request leaves unset."""

import logging
from typing import Any

from msgspec.structs import replace

from weir_decoder.prompt.chat import Chat
from weir_decoder.prompt.switches import thinking_wanted
from weir_protocol.errors import WeirError
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings.server import SAMPLING_FIELDS, ServerSettings

log = logging.getLogger("weir")

_UNSET = Options()


class RequestDefaults:
    def __init__(self, settings: ServerSettings, chat: Chat | str) -> None:
        self._defaults, self._chat = settings.default_options, chat
        if ignored := sorted(
            settings.generation_config.keys() - {*SAMPLING_FIELDS, "max_new_tokens", "do_sample"}
        ):
            log.warning("these fields of override_generation_config have no effect: %s", ignored)
        # Otherwise every request would be refused for it.
        if isinstance(chat, Chat) and (taken := chat.reserved & self._defaults.chat_template_kwargs.keys()):
            raise WeirError("is a variable that Weir sets", f"default_chat_template_kwargs.{min(taken)}")
        try:
            thinking_wanted(self._defaults)
        except WeirError as error:
            raise WeirError(error.message, f"default_{error.param}") from None

    def apply(self, request: Request) -> Request:
        defaults, options = self._defaults, request.options
        if defaults == _UNSET:
            return request
        unset = [name for name in SAMPLING_FIELDS if getattr(options, name) == getattr(_UNSET, name)]
        changes: dict[str, Any] = {name: getattr(defaults, name) for name in unset}
        if (cap := defaults.max_tokens) is not None:
            changes["max_tokens"] = cap if options.max_tokens is None else min(options.max_tokens, cap)
        if not request.raw:
            changes["chat_template_kwargs"] = self._variables(options)
        return replace(request, options=replace(options, **changes))

    def _variables(self, options: Options) -> dict[str, Any]:
        """A default also yields to the variables that a request sets through its effort or its budget."""
        own = {name: value for name, value in options.chat_template_kwargs.items() if value is not None}
        if isinstance(self._chat, str):
            return own
        decided = self._chat.learned.switches.variables(
            thinking_wanted(options), options.reasoning_effort, options.thinking_token_budget, own
        )
        defaults = self._defaults.chat_template_kwargs
        return {name: value for name, value in defaults.items() if name not in decided} | own
