"""Logging that never includes a user's text."""

import logging
import traceback
from typing import Any

# These exceptions describe the machine or tensors. Others, such as KeyError, may quote a prompt.
_QUOTABLE = (RuntimeError, MemoryError, OSError)


def describe(error: BaseException) -> str:
    """An unexpected exception, in words that are safe for a log and for another client."""
    name = type(error).__name__
    return f"{name}: {error}" if isinstance(error, _QUOTABLE) else name


class _Formatter(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        return "".join(["Traceback:\n", *traceback.format_tb(ei[2]), describe(ei[1])])


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("weir").setLevel(logging.INFO)
