"""Downloads an image, from the hosts that the operator lists and no others."""

import asyncio

import aiohttp
from yarl import URL

from weir_protocol.errors import WeirError

_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


class Fetcher:
    """Each of `hosts` is a name or an address. With a port, it allows only that port."""

    def __init__(self, hosts: list[str]) -> None:
        self._hosts = {*map(_read_host, hosts)}

    def fetch(self, url: str, most_bytes: int, seconds: float) -> bytes:
        """Stops reading once it has more than `most_bytes`."""
        # The text of these exceptions may hold the whole URL, and so a signature.
        try:
            return asyncio.run(self._fetch(URL(url), most_bytes, seconds))
        except TimeoutError:
            raise WeirError("the request's images took too long to fetch (max_image_fetch_s)") from None
        except (aiohttp.ClientError, OSError) as error:
            raise WeirError(f"the image could not be fetched ({type(error).__name__})") from None
        except ValueError:
            raise WeirError("the image's URL is not valid") from None

    async def _fetch(self, url: URL, most_bytes: int, seconds: float) -> bytes:
        if seconds <= 0:
            raise TimeoutError
        async with (
            asyncio.timeout(seconds),
            # A small compressed body can unpack to any size.
            aiohttp.ClientSession(auto_decompress=False, headers={"accept-encoding": "identity"}) as session,
        ):
            for redirects in range(_MOST_REDIRECTS + 1):
                if not self._allows(url):
                    how = "redirects to" if redirects else "names"
                    raise WeirError(
                        f"the image's URL {how} a host that the server does not list (image_hosts)"
                    )
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "location" not in response.headers:
                        return await _body(response, most_bytes)
                    url = url.join(URL(response.headers["location"]))
        raise WeirError(f"the image's URL redirects more than {_MOST_REDIRECTS} times")

    def _allows(self, url: URL) -> bool:
        listed = {(url.raw_host, None), (url.raw_host, url.port)} & self._hosts
        return url.scheme in ("http", "https") and bool(listed)


def _read_host(entry: str) -> tuple[str, int | None]:
    try:
        url = URL(f"//{entry}")
        if url.raw_host and not {*entry} & {*"/*@?# "}:
            return url.raw_host, url.explicit_port
    except ValueError:
        pass
    raise WeirError(f"{entry!r} is not a host, such as cdn.example.com or 10.0.0.5:9000", "image_hosts")


async def _body(response: aiohttp.ClientResponse, most_bytes: int) -> bytes:
    if response.status != 200:
        raise WeirError(f"the image's URL answers with status {response.status}")
    body = bytearray()
    while len(body) <= most_bytes and (chunk := await response.content.readany()):
        body += chunk
    return bytes(body)
