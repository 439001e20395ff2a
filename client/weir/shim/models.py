"""The names that the server answers to."""

from datetime import UTC, datetime

from weir.client import AsyncClient
from weir.shim.api import Json, Refusal
from weir_protocol.request import ModelInfo
from weir_protocol.settings.limits import LimitSettings

_ANY = "*"


class Models:
    """Caches the decoder's model info, and refreshes it for an unknown name in case Triton was restarted."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._info: ModelInfo | None = None
        self._created = datetime.now(UTC).replace(microsecond=0)

    async def resolve(self, name: str) -> str:
        """The model name for the response. A request that names no model gets the first served name."""
        info = self._info if self._info and _serves(self._info, name) else await self._fetch(name)
        return name or _listed(info)[0]

    async def limits(self) -> LimitSettings:
        return (self._info or await self._fetch()).limits

    async def context(self) -> int:
        return (self._info or await self._fetch()).max_model_len

    async def card(self, name: str) -> Json:
        return self._card(name, await self._fetch(name))

    async def listing(self) -> Json:
        info = await self._fetch()
        names = _listed(info)
        return {
            "object": "list",
            "data": [self._card(name, info) for name in names],
            "has_more": False,
            "first_id": names[0],
            "last_id": names[-1],
        }

    async def _fetch(self, name: str = "") -> ModelInfo:
        info = self._info = await self._client.info()
        if not _serves(info, name):
            raise Refusal(404, f"{name!r} does not exist; this server has {', '.join(info.names)}", "model")
        return info

    def _card(self, name: str, info: ModelInfo) -> Json:
        """A model card with OpenAI's, vLLM's and Anthropic's fields, since their clients share the route."""
        return {
            "id": name,
            "object": "model",
            "created": int(self._created.timestamp()),
            "owned_by": "weir",
            "max_model_len": info.max_model_len,
            "type": "model",
            "display_name": name,
            "created_at": self._created,
            "lifecycle": "active",
            "max_input_tokens": info.max_model_len,
        }


def _serves(info: ModelInfo, name: str) -> bool:
    return not name or name in info.names or _ANY in info.names


def _listed(info: ModelInfo) -> list[str]:
    return [name for name in info.names if name != _ANY] or [_ANY]
