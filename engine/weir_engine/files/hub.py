"""Lets a cached model load at once when the hub is out of reach."""

import logging
import os
import threading
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_session, hf_hub_url

log = logging.getLogger("weir")

_ANSWER_SECONDS = 5


def use_cache_if_hub_is_down(model: str) -> None:
    """The hub's client would try each file for many seconds, before it took the cached one all the same.

    This takes the whole process offline.
    """
    # A quantization or a file may follow the repo's name.
    repo = "/".join(model.partition(":")[0].split("/")[:2])
    cached = os.path.isdir(Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}"))
    if (
        constants.HF_HUB_OFFLINE
        or os.path.exists(model)
        or not cached
        or _answers(hf_hub_url(repo, "config.json"))
    ):
        return
    log.warning("the hub is out of reach, so %s is loaded from the cache", model)
    constants.HF_HUB_OFFLINE = True


def _answers(url: str) -> bool:
    statuses: list[int] = []

    def ask() -> None:
        # The errors are those of whichever HTTP library the hub's client uses.
        with suppress(Exception):
            statuses.append(get_session().head(url, timeout=_ANSWER_SECONDS).status_code)

    # On a thread, since no timeout covers the look-up of a name.
    (asking := threading.Thread(target=ask, daemon=True)).start()
    asking.join(_ANSWER_SECONDS)
    return any(status < 500 for status in statuses)
