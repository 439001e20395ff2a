"""The operator's and the checkpoint's defaults for what a request leaves unset."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict, replace

from weir_decoder.prompt.chat import Chat
from weir_decoder.prompt.switches import thinking_wanted
from weir_decoder.vocabulary import Vocabulary
from weir_engine.files.generation_config import GenerationConfig
from weir_engine.sampling_params import SamplingParams
from weir_protocol.errors import WeirError, checked
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings.server import ServerSettings

log = logging.getLogger("weir")

_UNSET = Options()


class RequestDefaults:
    def __init__(
        self,
        settings: ServerSettings,
        chat: Chat | str,
        checkpoint: Mapping[str, Any],
        vocabulary: Vocabulary,
    ) -> None:
        self._defaults, self._chat = settings.default_options, chat
        self._config = config = _overridden(checkpoint, settings.generation_config)
        self._sampling = asdict(config)
        self._biases, self._bans = (
            config.biases(vocabulary.size),
            config.bans(vocabulary.size, vocabulary.eos),
        )
        # A control token adds no text, so no stop string would match it.
        controls = {vocabulary.spelling(token): token for token in vocabulary.silent}
        self._stop_tokens = [controls[text.encode()] for text in config.stops if text.encode() in controls]
        self._stops = [text for text in config.stops if text.encode() not in controls]
        # Otherwise every request would be refused for it.
        if isinstance(chat, Chat) and (taken := chat.reserved & self._defaults.chat_template_kwargs.keys()):
            raise WeirError("is a variable that Weir sets", f"default_chat_template_kwargs.{min(taken)}")
        try:
            thinking_wanted(self._defaults)
        except WeirError as error:
            raise WeirError(error.message, f"default_{error.param}") from None

    def apply(self, request: Request) -> Request:
        options = request.options
        changes = self._lengths(options)
        if (self._stops or self._stop_tokens) and not options.ignore_eos:
            changes["stop"] = tuple(dict.fromkeys([*options.stop, *self._stops]))
            changes["stop_token_ids"] = tuple(dict.fromkeys([*options.stop_token_ids, *self._stop_tokens]))
        if self._defaults != _UNSET and not request.raw:
            changes["chat_template_kwargs"] = self._variables(options)
        return replace(request, options=replace(options, **changes)) if changes else request

    def sampling(self, options: Options) -> SamplingParams:
        """The checkpoint's bans hold whatever a request's bias is, as in transformers, vLLM and llama.cpp."""
        return dataclasses.replace(
            SamplingParams.of(options, self._sampling),
            logit_bias=self._biases | options.logit_bias | self._bans,
            suppressed=frozenset(self._bans),
        )

    def _lengths(self, options: Options) -> dict[str, Any]:
        """The checkpoint's `max_new_tokens` is a default, and the operator's a cap."""
        most, least = options.max_tokens, self._config.min_new_tokens
        if most is None and self._config.max_new_tokens:
            most = max(self._config.max_new_tokens, options.min_tokens)
        if most is not None:
            most = min(most, self._defaults.max_tokens or most)
            least = min(least, most)
        lengths = {"max_tokens": most, "min_tokens": options.min_tokens or least}
        return {name: value for name, value in lengths.items() if value != getattr(options, name)}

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


def _overridden(checkpoint: Mapping[str, Any], override: dict[str, Any]) -> GenerationConfig:
    """Logs what is not applied."""
    # The checkpoint's stop tokens are the vocabulary's by now.
    gone = {*override, "eos_token_id", *["do_sample"] * ("temperature" in override)}
    kept = {name: value for name, value in checkpoint.items() if name not in gone and value is not None}
    for source, fields in ("generation_config", kept), ("override_generation_config", override):
        if names := checked(fields, GenerationConfig, source).not_applied(fields):
            log.warning("these fields of %s have no effect: %s", source, names)
    return checked(kept | override, GenerationConfig)
