"""OpenAI's /v1/completions: raw prompts, and the scoring that evaluation harnesses do with them."""

import codecs
from collections import defaultdict
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from weir.shim import openai
from weir.shim.api import Api, ApiRequest, Job, Json, encode, refuse, required
from weir.shim.logprobs import spelling
from weir.wire import Prompt
from weir_protocol.deltas import Delta, Logprob
from weir_protocol.errors import WeirError, checked
from weir_protocol.limits import check_count
from weir_protocol.options import Count, Options, Positive, read_options
from weir_protocol.settings.limits import LimitSettings

_REFUSED = {"suffix": "the model only goes on from the prompt's end", **openai.VLLM_REFUSED}


def translate(request: ApiRequest) -> Job:
    refuse(request.body, _REFUSED)
    request.field_names.update(text_input="prompt", input_ids="prompt")
    openai.name_constraint(request)
    prompts = _prompts(required(request.body, "prompt"), request.limits)
    requested = read_options(request.body | {"tools": None, "tool_choice": None})
    if checked(request.body.get("best_of", 1), Positive, "best_of") > requested.n:
        raise WeirError("is not supported above n", "best_of")
    if len(prompts) > 1:
        check_count(
            "n", len(prompts) * requested.n, "choices over all prompts", request.limits, "max_prompts"
        )
        # Each prompt goes to Triton with its own copy.
        copies = len(prompts) * len(encode(requested))
        check_count("prompt", copies, "bytes of options over all prompts", request.limits, "max_body_bytes")
    options = requested
    if requested.echo and requested.prompt_logprobs is None:
        options = replace(requested, prompt_logprobs=requested.logprobs)
    encoder = CompletionEncoder(request, requested)
    return Job(prompts, encoder.needing(options), encoder)


def _prompts(value: object, limits: LimitSettings) -> list[Prompt]:
    if isinstance(value, str):
        return [value]
    items = checked(value, list[object], "prompt")
    if not items:
        raise WeirError("is empty", "prompt")
    if isinstance(items[0], int):
        return [checked(items, list[Count], "prompt")]
    check_count("prompt", len(items), "prompts", limits, "max_prompts")
    if [] in items:
        raise WeirError("is empty", f"prompt[{items.index([])}]")
    return list(checked(items, list[str | list[Count]], "prompt"))


class Offsets:
    """Tracks each token's character offset in a choice's text. A token may hold only part of a character."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._length = 0

    def take(self, entry: Logprob) -> int:
        start = self._length
        self._length += len(self._decode(entry.data))
        return start


class CompletionEncoder(openai.ChoicesEncoder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: ApiRequest, options: Options) -> None:
        super().__init__(request, options)
        self._offsets: defaultdict[int, Offsets] = defaultdict(Offsets)
        self._given_prompt: set[int] = set()

    def chunk_choices(self, delta: Delta) -> list[Json]:
        return [self.whole_choice(delta)]

    def whole_choice(self, joined: Delta) -> Json:
        choice: Json = {
            "index": joined.index,
            "text": joined.content,
            "logprobs": None,
            "finish_reason": None,
        }
        if self.options.logprobs is not None:
            choice["logprobs"] = self._logprobs(joined)
        if self.options.prompt_logprobs is not None and joined.prompt_logprobs:
            choice["prompt_logprobs"] = self.lists.of(_by_id, joined.prompt_logprobs)
        if self.options.return_token_ids:
            choice["token_ids"] = joined.token_ids
            # A stream has them once for each choice.
            if joined.index not in self._given_prompt and (ids := self.prompt_ids(joined)):
                choice["prompt_token_ids"] = self.lists.of(int, ids)
                self._given_prompt.add(joined.index)
        return choice | openai.ending(joined) if joined.finish_reason else choice

    def _logprobs(self, delta: Delta) -> Json:
        entries = delta.prompt_logprobs + delta.logprobs if self.options.echo else delta.logprobs
        return {
            "tokens": self.lists.of(partial(spelling, as_id=self.as_ids), entries),
            "token_logprobs": self.lists.of(attrgetter("logprob"), entries),
            "top_logprobs": self.lists.of(partial(_by_text, as_ids=self.as_ids), entries),
            "text_offset": self.lists.of(self._offsets[delta.index].take, entries),
        }


def _by_text(entry: Logprob, as_ids: bool) -> Json | None:
    """Logprobs of the top tokens and the chosen one, by text. If two share a text, the likelier wins."""
    if entry.logprob is None:
        return None
    found: Json = {}
    for other in (*entry.top, entry):
        found.setdefault(spelling(other, as_ids), other.logprob)
    return found


def _by_id(entry: Logprob) -> object:
    return None if entry.logprob is None else entry.as_vllm(spelling)


API = Api(translate, openai.error_body, openai.FIELDS | {"prompt", "best_of"})
