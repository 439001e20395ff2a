"""A loaded model with its engine, and the way from a request to sequences."""

import hashlib

import msgspec
import torch
from msgspec.structs import replace
from transformers import PreTrainedModel

from weir_decoder.engine.engine import Engine, step_tokens
from weir_decoder.engine.params import Sampling
from weir_decoder.engine.sequence import Sequence
from weir_decoder.grammar.compiler import Grammars
from weir_decoder.model.loading import context_length, load_model
from weir_decoder.model.runner import BLOCK_SIZE, Runner
from weir_decoder.prompt.builder import Prompter
from weir_decoder.prompt.length import too_long
from weir_decoder.rules.turn import Turn
from weir_protocol.errors import WeirError
from weir_protocol.frames import Opening
from weir_protocol.limits import check_count, check_request
from weir_protocol.request import ModelInfo, Request, Tokenized
from weir_protocol.settings import Settings
from weir_protocol.settings.engine import EngineSettings


class Decoder:
    """`engine` is for one thread. The methods are for any, and may be slow."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        model = load_model(settings.engine.model)
        self._defaults = model.generation_config.to_diff_dict()
        context = _asked_context(model, settings.engine)
        runner = _runner(model, settings.engine, context)
        self._context = min(context, runner.num_blocks * BLOCK_SIZE)
        if self._context < max(settings.engine.max_model_len, 1):
            raise WeirError(f"the cache holds {self._context} tokens, the context {context}", "kv_cache_gb")
        self.engine = Engine(runner, settings.engine, self._context)

        eos = self._defaults.get("eos_token_id", [])
        self._prompter = Prompter(settings, runner.vocab_size, [eos] if isinstance(eos, int) else eos)
        self.vocabulary = self._prompter.vocabulary
        self._grammars = Grammars(self.vocabulary, settings.rules, settings.limits.max_compile_s)
        names = tuple(filter(None, map(str.strip, settings.server.served_model_name.split(","))))
        self.info = ModelInfo(
            names or (settings.engine.model,),
            self._context,
            self._prompter.dialect,
            settings.limits,
        )

    def tokenize(self, request: Request) -> Tokenized:
        check_request(request, self._settings.limits)
        # Agents ask how far over they are, but each token takes hundreds of bytes to count.
        prompt = self._prompter.build(request, max(self._context, self._settings.limits.max_json_values))
        return Tokenized(prompt.text, prompt.ids, self._context)

    def prepare(self, request: Request, stream: str) -> tuple[Opening, list[Sequence]]:
        settings, brief = self._settings, _without_prompt(request)
        options = brief.options
        self._check(request)
        prompt = self._prompter.build(request, self._context)
        self._check_prompt(request, prompt.ids)
        room = self._context - len(prompt.ids)
        sampling = Sampling.of(options, self._defaults)
        # With the prefix cache off, a request's choices still share their prompt.
        salt = options.cache_salt if settings.engine.prefix_cache else stream
        sequences = []
        for choice, grammar in enumerate(self._grammars.build_each(options, prompt.framing, options.n)):
            sequences.append(
                Sequence(
                    prompt.ids,
                    sampling,
                    Turn(options, prompt.framing, self.vocabulary, settings.rules, room, grammar),
                    self.vocabulary,
                    stream=stream,
                    choice=choice,
                    # Hashed, so that no salt can pose as the name of another's block.
                    salt=hashlib.sha256(salt.encode()).digest(),
                    prompt_only=options.max_tokens == 0,
                )
            )
        echo = prompt.text if options.echo else ""
        sent = msgspec.Raw(msgspec.json.encode(request))
        return Opening(brief, prompt.framing, settings.stages, len(prompt.ids), echo, sent), sequences

    def _check(self, request: Request) -> None:
        check_request(request, self._settings.limits)
        options, size = request.options, self.vocabulary.size
        if options.replay and not self._settings.server.allow_replay:
            raise WeirError("is refused unless the server runs with --allow-replay", "replay")
        if (highest := max(options.logit_bias, default=0)) >= size:
            raise WeirError(f"{highest} is not among the model's {size} tokens", "logit_bias")
        if options.replay:
            length = options.n * len(options.replay.text)
            check_count(
                "replay.text", length, "characters over all choices", self._settings.limits, "max_json_values"
            )

    def _check_prompt(self, request: Request, ids: list[int]) -> None:
        options, field = request.options, "prompt" if request.raw else "messages"
        # A tokenizer may know more tokens than its model. On a card, one such id ends every request.
        if (highest := max(ids)) >= self.vocabulary.size:
            name = self.vocabulary.tokenizer.convert_ids_to_tokens(highest)
            raise WeirError(f"{name} is a token of the tokenizer that the model does not have", field)
        if self._context - len(ids) < (options.max_tokens != 0):
            raise too_long(str(len(ids)), self._context, field)
        if options.n > 1 and (options.echo or options.prompt_logprobs is not None):
            repeated = options.n * len(ids) * (1 + (options.prompt_logprobs or 0))
            check_count("n", repeated, "prompt tokens to repeat", self._settings.limits, "max_json_values")


def _without_prompt(request: Request) -> Request:
    """What both steps keep of a request while it waits and runs."""
    options = replace(request.options, chat_template_kwargs={})
    return replace(request, messages=None if request.raw else [], text=None, token_ids=None, options=options)


def _asked_context(model: PreTrainedModel, settings: EngineSettings) -> int:
    own = context_length(model.config)
    if settings.max_model_len > own:
        raise WeirError(f"is above the model's own context of {own}", "max_model_len")
    return settings.max_model_len or own


def _runner(model: PreTrainedModel, settings: EngineSettings, context: int) -> Runner:
    """Each device's code is imported only there: one needs numba, the other the Triton language."""
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise WeirError("is cuda, but torch finds no CUDA device", "device")
    if settings.device != "cpu" and torch.cuda.is_available():
        from weir_decoder.model.cuda.runner import CudaRunner

        return CudaRunner(model, settings, context, step_tokens(settings, torch.device("cuda")))
    from weir_decoder.model.cpu.runner import CpuRunner

    return CpuRunner(model, settings, context)
