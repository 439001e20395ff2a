"""Tells an addition to the surface from a break of it."""

from tests.release.surface import LOWER_BOUNDS

_BOUNDED = ("bounds", "int", "float", "str", "bytes")


def breaks(then, now, path=()):
    """What worked with `then` and may not with `now`, one line each."""
    place, key = " > ".join(path), path[-1] if path else None
    if key in _BOUNDED:
        kept = all(_no_tighter(name, then.get(name), bound) for name, bound in now.items())
    elif isinstance(then, dict) and isinstance(now, dict) and not (key == "default" and not then):
        gone = [f"{place} > {name}: gone" for name in then if name not in now]
        shared = [name for name in then if name in now]
        return gone + [line for name in shared for line in breaks(then[name], now[name], (*path, name))]
    elif not (isinstance(then, list) and isinstance(now, list)) or "default" in path:
        kept = then == now
    elif key == "positional":
        kept = now[: len(then)] == then
    elif key == "order":
        kept = [name for name in now if name in then] == then
    elif key == "required":
        kept = set(now) <= set(then)
    else:
        kept = set(then) <= set(now)
    return [] if kept else [f"{place}: was {then!r}, is {now!r}"]


def _no_tighter(name, then, now):
    return then is not None and (now <= then if name in LOWER_BOUNDS else now >= then)
