"""OpenAI's /v1/chat/completions. The decoder takes messages and options in this API's form."""

from typing import Literal

from msgspec import Struct

from weir.shim import openai
from weir.shim.api import Api, ApiRequest, Job, Json, objects, refuse, required
from weir.shim.logprobs import token_logprobs
from weir_protocol.aliases import is_hosted, tidied_tool
from weir_protocol.deltas import Delta
from weir_protocol.errors import WeirError, checked
from weir_protocol.options import Options, Tool, read_options

_REFUSED = {
    "audio": "the model writes text only",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "moderation": "there is no moderation model",
    "prompt_logprobs": "use /v1/completions",
    **openai.VLLM_REFUSED,
}


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


def translate(request: ApiRequest) -> Job:
    body = request.body
    refuse(body, _REFUSED)
    if set(checked(body.get("modalities", []), list[str], "modalities")) - {"text"}:
        raise WeirError("is not supported: the model writes text only", "modalities")
    messages = checked(required(body, "messages"), list[Json], "messages")
    if "max_completion_tokens" in body:
        request.field_names["max_tokens"] = "max_completion_tokens"
    openai.name_constraint(request)
    options = read_options(body | _tools(request) | {"echo": None, "prompt_logprobs": None})
    encoder = ChatEncoder(request, options)
    return Job([messages], encoder.needing(options), encoder)


def _tools(request: ApiRequest) -> Json:
    """The tool options. Hosted tools are left out, and so are those that an `allowed_tools` choice omits."""
    sent = objects(request.body.get("tools", []), "tools")
    tools = {
        at: checked(tidied_tool(tool), Tool, f"tools[{at}]")
        for at, tool in enumerate(sent)
        if not is_hosted(tool)
    }
    hosted = [f"tool {tool['type']}" for tool in sent if is_hosted(tool)]
    fields: Json = {"left_out": hosted + ["tool web_search"] * ("web_search_options" in request.body)}
    choice = request.body.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = checked(choice.get("allowed_tools"), AllowedTools, "tool_choice.allowed_tools")
        names = {tool.function.name for tool in allowed.tools}
        tools = {at: tool for at, tool in tools.items() if tool.function.name in names}
        fields["tool_choice"] = allowed.mode
    request.field_names.update({f"tools[{new}]": f"tools[{old}]" for new, old in enumerate(tools)})
    return fields | {"tools": list(tools.values())}


class ChatEncoder(openai.ChoicesEncoder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ApiRequest, options: Options) -> None:
        super().__init__(request, options)
        self._started = 0

    def chunk_choices(self, delta: Delta) -> list[Json]:
        # The role and the finish reason get their own chunks, as the SDKs' stream accumulators expect.
        choices = []
        # OpenAI's accumulator lists choices as they first appear, so none may start before a lower one.
        for index in range(self._started, delta.index + 1):
            content = "" if index == delta.index and not (delta.reasoning or delta.calls) else None
            choices.append(_bare_choice(index, {"role": "assistant", "content": content}))
            self._started += 1
        if (fields := _delta_fields(delta)) or delta.token_ids or delta.logprobs:
            choices.append(_bare_choice(delta.index, fields) | self._tokens(delta))
        if delta.finish_reason:
            choices.append(_bare_choice(delta.index, {}) | openai.ending(delta))
        return choices

    def whole_choice(self, joined: Delta) -> Json:
        message: Json = {"role": "assistant", "content": None if joined.calls else "", "refusal": None}
        message |= _delta_fields(joined)
        for call in message.get("tool_calls", ()):
            del call["index"]
        choice = {"index": joined.index, "message": message, "logprobs": None}
        return choice | self._tokens(joined) | openai.ending(joined)

    def top_fields(self, first: Delta) -> Json:
        return {"prompt_token_ids": first.prompt_token_ids} if self.options.return_token_ids else {}

    def _tokens(self, delta: Delta) -> Json:
        fields: Json = {}
        if self.options.logprobs is not None:
            fields["logprobs"] = {
                "content": token_logprobs(self.lists, delta.logprobs, self.as_ids),
                "refusal": None,
            }
        if self.options.return_token_ids:
            fields["token_ids"] = delta.token_ids
        return fields


def _bare_choice(index: int, fields: Json) -> Json:
    return {"index": index, "delta": fields, "logprobs": None, "finish_reason": None}


def _delta_fields(delta: Delta) -> Json:
    fields: Json = {}
    if delta.reasoning:
        fields["reasoning_content"] = delta.reasoning
    if delta.content:
        fields["content"] = delta.content
    if delta.calls:
        fields["tool_calls"] = [call.as_openai() for call in delta.calls]
    return fields


API = Api(translate, openai.error_body, openai.FIELDS | {"messages", "modalities", "web_search_options"})
