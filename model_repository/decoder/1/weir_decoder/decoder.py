"""Turns a request into generations for a backend: it checks it, builds its prompt and its rules."""

import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import Executor

import msgspec
from msgspec.structs import replace

from weir_decoder.backends.protocol import Backend
from weir_decoder.generation import Generation
from weir_decoder.grammar.compiler import GrammarCompiler
from weir_decoder.grammar.request import RequestGrammars
from weir_decoder.prompt.builder import Prompt, PromptBuilder
from weir_decoder.prompt.length import too_long
from weir_decoder.prompt.repeated_calls import repeated_calls
from weir_decoder.request_defaults import RequestDefaults
from weir_decoder.rules.turn import Turn
from weir_protocol.deltas import Intervention, InterventionName
from weir_protocol.errors import WeirError
from weir_protocol.frames import Origin, StreamHeader
from weir_protocol.limits import check_count, check_request
from weir_protocol.request import ModelInfo, Request, Tokenized
from weir_protocol.settings import Settings, changed_eager_settings
from weir_runtime.parameters import readable

# Clients choose some of these details.
_MOST_NOTES, _LONGEST_NOTE = 64, 80

log = logging.getLogger("weir")


class Decoder:
    """Its methods are for any thread, and may be slow. Without a `backend`, the settings choose one."""

    def __init__(self, settings: Settings, backend: Backend | None = None) -> None:
        self.backend = backend = backend or _load_backend(settings)
        _log_guard_level(settings)
        self._settings = settings
        self._defaults, self._context = backend.info.defaults, backend.info.context

        eos = self._defaults.get("eos_token_id", [])
        self.prompts = PromptBuilder(
            settings, backend.info.vocab_size, [eos] if isinstance(eos, int) else eos, backend.vision
        )
        self.vocabulary = self.prompts.vocabulary
        # Agents ask how far over the context they are, but each token takes hundreds of bytes to count.
        self._most_counted = max(self._context, settings.limits.max_json_values)
        self._request_defaults = RequestDefaults(
            settings.server, self.prompts.chat, self._defaults, self.vocabulary
        )
        self._grammars = GrammarCompiler(self.vocabulary, settings.rules, settings.limits.max_compile_s)
        names = tuple(filter(None, map(str.strip, settings.server.served_model_name.split(","))))
        self.info = ModelInfo(
            names or (settings.engine.model,),
            self._context,
            self.prompts.dialect,
            settings.limits,
            self.prompts.format.summary,
        )

    def tokenize(self, request: Request) -> Tokenized:
        request = self._request_defaults.apply(request)
        check_request(request, self._settings.limits)
        prompt = self._prompt(request, self._most_counted)
        return Tokenized(prompt.text, prompt.ids, self._context)

    def prepare(
        self,
        request: Request,
        stream: str,
        dumped: bool = False,
        left: Callable[[], bool] = lambda: False,
        workers: Executor | None = None,
    ) -> tuple[StreamHeader, list[Generation]]:
        """`workers` do what a turn has to wait for. Without any, whoever steps the backend does it."""
        request = self._request_defaults.apply(request)
        self._check(request)
        settings, brief = self._settings, _brief(request)
        options = brief.options
        prompt = self._prompt(request, self._context)
        self._check_prompt(request, prompt.ids)
        sampling = self._request_defaults.sampling(options)
        # With the prefix cache off, a request's choices still share their prompt.
        salt = options.cache_salt if settings.engine.prefix_cache else stream
        generations = []
        grammars = RequestGrammars(self._grammars, options, prompt.parser_config, workers)
        # Last, since nothing costs more.
        prompt = self._with_images_encoded(request, prompt, left)
        room = self._context - len(prompt.ids)
        for choice in range(options.n):
            generations.append(
                Generation(
                    prompt.ids,
                    sampling,
                    Turn(options, prompt.parser_config, self.vocabulary, settings.rules, room, grammars),
                    self.vocabulary,
                    stream=stream,
                    choice=choice,
                    # Hashed, so that no salt can pose as the name of another's block.
                    salt=hashlib.sha256(salt.encode()).digest(),
                    prompt_only=options.max_tokens == 0,
                    images=prompt.images,
                )
            )
        origin = None
        if dumped:
            engine = settings.engine
            origin = Origin(
                readable(self.info.names[0]), readable(engine.model), engine.revision, prompt.text
            )
            for generation in generations:
                generation.turn.discarded = []
        echo = prompt.text if options.echo else ""
        sent = msgspec.Raw(msgspec.json.encode(request))
        return StreamHeader(
            brief,
            prompt.parser_config,
            settings.stages,
            len(prompt.ids),
            echo,
            sent,
            settings.rules.guards_for(options),
            interventions=(
                *_noted("input_left_out", [*options.left_out, *prompt.left_out]),
                *_noted("schema_relaxed", grammars.relaxed),
            ),
            prompt_token_ids=prompt.ids if options.return_token_ids else [],
            origin=origin,
            repeated_calls=repeated_calls(request.messages or []) if options.callable_tools else frozenset(),
        ), generations

    def tokenizer_info(self) -> dict[str, object]:
        """The fields of `tokenizer_config.json` that clients ask a server for."""
        tokenizer = self.vocabulary.tokenizer
        return {
            "tokenizer_class": type(tokenizer).__name__,
            "chat_template": tokenizer.chat_template,
            "model_max_length": self._context,
            **tokenizer.special_tokens_map,
        }

    def _prompt(self, request: Request, most: int) -> Prompt:
        options = request.options
        if not (count := options.truncate_prompt_tokens):
            return self.prompts.build(request, most)
        if count < 0:
            count = max(self._context - (1 if options.max_tokens is None else options.max_tokens), 1)
        prompt = self.prompts.build(request, self._most_counted)
        return self.prompts.truncated(prompt, count, options.truncation_side)

    def _with_images_encoded(self, request: Request, prompt: Prompt, left: Callable[[], bool]) -> Prompt:
        if isinstance(images := self.prompts.images.encoded(prompt.images, left), WeirError):
            # This time a user's image is refused by name, and one in a result is left out.
            prompt = self._prompt(request, self._context)
            self._check_prompt(request, prompt.ids)
            if isinstance(images := self.prompts.images.encoded(prompt.images, left), WeirError):
                raise images
        return prompt._replace(images=images)

    def _check(self, request: Request) -> None:
        check_request(request, self._settings.limits)
        options, size = request.options, self.vocabulary.size
        if options.replay and not self._settings.server.allow_replay:
            raise WeirError("is refused unless the server runs with --allow-replay", "replay")
        for field in ("logit_bias", "allowed_token_ids"):
            if (highest := max(getattr(options, field), default=0)) >= size:
                raise WeirError(f"{highest} is not among the model's {size} tokens", field)
        if options.replay:
            length = options.n * len(options.replay.text)
            check_count(
                "replay.text", length, "characters over all choices", self._settings.limits, "max_json_values"
            )

    def _check_prompt(self, request: Request, ids: list[int]) -> None:
        options, field = request.options, "prompt" if request.raw else "messages"
        # A tokenizer may know more tokens than its model. On a GPU, one such id ends every request.
        if (highest := max(ids)) >= self.vocabulary.size:
            name = self.vocabulary.tokenizer.convert_ids_to_tokens(highest)
            raise WeirError(f"{name} is a token of the tokenizer that the model does not have", field)
        if self._context - len(ids) < (options.max_tokens != 0):
            raise too_long(str(len(ids)), self._context, field)
        if options.n > 1 and (options.echo or options.prompt_logprobs is not None):
            repeated = options.n * len(ids) * (1 + (options.prompt_logprobs or 0))
            check_count("n", repeated, "prompt tokens to repeat", self._settings.limits, "max_json_values")


def _load_backend(settings: Settings) -> Backend:
    """Each is imported only here, since an install may have the libraries of just one."""
    if settings.engine.urls:
        from weir_decoder.backends.remote.backend import RemoteBackend

        return RemoteBackend(settings.engine)
    from weir_decoder.backends.local import LocalBackend

    return LocalBackend(settings.engine)


def _log_guard_level(settings: Settings) -> None:
    if settings.rules.guards != "eager" and (names := ", ".join(changed_eager_settings(settings))):
        log.warning("these settings tune only requests that ask for the guard level eager: %s", names)


def _noted(name: InterventionName, details: list[str]) -> list[Intervention]:
    return [Intervention(name, 0, detail[:_LONGEST_NOTE]) for detail in dict.fromkeys(details)][:_MOST_NOTES]


def _brief(request: Request) -> Request:
    """What both steps keep of a request while it waits and runs."""
    options = replace(request.options, chat_template_kwargs={})
    return replace(request, messages=None if request.raw else [], text=None, token_ids=None, options=options)
