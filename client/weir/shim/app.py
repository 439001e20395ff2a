"""The routes, and what they share: the request id, the body, the model's name and errors."""

import codecs
import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeAlias

from fastapi import FastAPI, Request, Response
from sse_starlette.sse import AppStatus
from starlette.requests import ClientDisconnect

from weir.client import AsyncClient
from weir.shim import chat, completions, messages, responses
from weir.shim.api import Api, Call, Json, NotFound, status_of, without_nulls
from weir.shim.exchange import generate, json_response, reported
from weir.shim.models import Models
from weir_protocol.errors import WeirError, checked, parse_json

Handler: TypeAlias = Callable[[Request, Api], Awaitable[Response]]

# It goes into headers and logs, so it is one short line of ASCII.
_REQUEST_ID = re.compile(r"[ -~]{1,256}")
_CLIENT_LEFT = 499


def create_app(triton: str) -> FastAPI:
    """The shim for the Triton at `HOST:PORT`, which need not be up yet."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[Json]:
        # Left on, this would end every stream at SIGTERM as if it were complete.
        AppStatus.enable_automatic_graceful_drain = False
        async with AsyncClient(triton) as client:
            yield {"client": client, "models": Models(client)}

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    routes: list[tuple[str, str, Handler, Api]] = [
        ("POST", "/v1/chat/completions", _generate, chat.API),
        ("POST", "/v1/completions", _generate, completions.API),
        ("POST", "/v1/responses", _generate, responses.API),
        ("POST", "/v1/messages", _generate, messages.API),
        ("POST", "/v1/messages/count_tokens", _count_tokens, messages.API),
        ("POST", "/tokenize", _tokenize, completions.API),
        ("GET", "/v1/models", _list_models, chat.API),
        ("GET", "/v1/models/{name:path}", _show_model, chat.API),
        ("GET", "/health", _health, chat.API),
    ]
    for method, path, handler, api in routes:
        app.add_route(path, _endpoint(handler, api), [method])
    app.add_exception_handler(404, lambda request, _: _no_route(request))
    return app


def _endpoint(handler: Handler, api: Api) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        request.state.id = uuid.uuid4().hex
        try:
            if given := request.headers.get("x-request-id"):
                if not _REQUEST_ID.fullmatch(given):
                    raise WeirError("must be at most 256 printable ASCII characters", "X-Request-Id")
                request.state.id = given
            response = await handler(request, api)
        except WeirError as error:
            response = json_response(api.error_body(reported(error, api, request.state.id)), status_of(error))
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_LEFT)
        # OpenAI's SDK reads the first and Anthropic's the second.
        response.headers["x-request-id"] = response.headers["request-id"] = request.state.id
        return response

    return endpoint


async def _read_call(request: Request) -> Call:
    text = (await request.body()).removeprefix(codecs.BOM_UTF8)
    body = without_nulls(checked(parse_json(text, "body"), Json, "body"))
    model = await request.state.models.resolve(checked(body.get("model", ""), str, "model"))
    return Call(body, model, request.state.id)


async def _generate(request: Request, api: Api) -> Response:
    return await generate(request.state.client, api, await _read_call(request), request)


async def _count_tokens(request: Request, api: Api) -> Response:
    job = api.translate(await _read_call(request))
    tokenized = await request.state.client.tokenize(job.prompts[0], job.options)
    return json_response({"input_tokens": len(tokenized.tokens)})


async def _tokenize(request: Request, api: Api) -> Response:
    call = await _read_call(request)
    job = (chat.API if "messages" in call.body else api).translate(call)
    if len(job.prompts) > 1:
        raise WeirError("must be one prompt", "prompt")
    found = await request.state.client.tokenize(job.prompts[0], job.options)
    return json_response(
        {
            "count": len(found.tokens),
            "tokens": found.tokens,
            "prompt": found.prompt,
            "max_model_len": found.max_model_len,
        }
    )


async def _list_models(request: Request, _: Api) -> Response:
    return json_response(await request.state.models.listing())


async def _show_model(request: Request, _: Api) -> Response:
    return json_response(await request.state.models.card(request.path_params["name"]))


async def _health(request: Request, _: Api) -> Response:
    if await request.state.client.ready():
        return json_response({"status": "ready"})
    return json_response({"status": "unavailable"}, 503)


def _no_route(request: Request) -> Response:
    error = NotFound(f"no such route: {request.method} {request.url.path}; the APIs are under /v1")
    return json_response(chat.API.error_body(error), 404)
