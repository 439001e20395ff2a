"""Measures work by counting, which a busy machine does not change."""

import cProfile
from collections.abc import Callable


def calls_made(work: Callable[[], object]) -> int:
    """Of Python's functions and of builtins, on this thread."""
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())
