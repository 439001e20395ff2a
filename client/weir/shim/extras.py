"""The routes that vLLM has beside the APIs, on which its clients and probes rely."""

import asyncio
import urllib.request
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import Response

from weir.shim import chat, messages
from weir.shim.api import Api, required, translated
from weir.shim.exchange import json_response, read_request
from weir_protocol.errors import WeirError, checked
from weir_protocol.options import Count
from weir_protocol.request import Tokenized
from weir_runtime.logs import DROPPED_LINES, dropped_lines

_METRICS_SECONDS = 10
# A proxy in the environment is for the internet, and not for the Triton next door.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


async def tokenize(request: Request, api: Api) -> Response:
    api_request = await read_request(request)
    body = api_request.body
    if "messages" in body and "system" in body:
        try:
            job = await translated(messages.API, api_request)
        except WeirError:
            # A chat body may have such a field too.
            job = await translated(chat.API, api_request)
    else:
        job = await translated(chat.API if "messages" in body else api, api_request)
    if len(job.prompts) > 1:
        raise WeirError("must be one prompt", "prompt")
    client = request.state.client
    # Harnesses tokenize an empty context, which is no prompt to generate from.
    if job.prompts[0] == "":
        found = Tokenized("", [], (await client.info()).max_model_len)
    else:
        found = await client.tokenize_for(api_request.key, job.prompts[0], job.options)
    fields = {"count": len(found.tokens), "tokens": found.tokens, "prompt": found.prompt}
    return json_response(fields | {"max_model_len": found.max_model_len})


async def detokenize(request: Request, _: Api) -> Response:
    api_request = await read_request(request)
    api_request.field_names.update(prompt="tokens", input_ids="tokens")
    tokens = checked(required(api_request.body, "tokens"), list[Count], "tokens")
    text = (await request.state.client.tokenize_for(api_request.key, tokens)).prompt if tokens else ""
    return json_response({"prompt": text})


async def tokenizer_info(request: Request, _: Api) -> Response:
    return Response(
        await request.state.client.tokenizer_info(request.state.key), media_type="application/json"
    )


async def show_version(_request: Request, _: Api) -> Response:
    return json_response({"version": version("triton-weir")})


async def health(request: Request, _: Api) -> Response:
    if await request.state.client.ready():
        return json_response({"status": "ready"})
    return json_response({"status": "unavailable"}, 503)


async def metrics(request: Request, _: Api) -> Response:
    address = request.state.metrics

    def fetch() -> bytes:
        with _DIRECT.open(f"http://{address}/metrics", timeout=_METRICS_SECONDS) as response:
            text = bytes(response.read())
        # The shim's count joins those of the two models.
        family = f"# TYPE {DROPPED_LINES.name} counter\n"
        return text.replace(
            family.encode(), f'{family}{DROPPED_LINES.name}{{process="shim"}} {dropped_lines()}\n'.encode()
        )

    try:
        return Response(await asyncio.to_thread(fetch), media_type="text/plain; version=0.0.4")
    except OSError as error:
        why = f"Triton's metrics at {address} cannot be read (see `weir shim --metrics`): {error}"
        raise WeirError(why, code="unavailable") from None
