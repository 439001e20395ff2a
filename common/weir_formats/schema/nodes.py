"""Turns a schema into a table that a value can be checked against with no search."""

from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec

from weir_formats.schema.keywords import CHECKED, Schema, as_list, listed, with_children
from weir_formats.schema.references import target_of
from weir_formats.schema.steps import OutOfSteps, Steps

# A part whose keywords are in the order of checking, with a place in the table for each part inside it.
Node = dict[str, Any]
# Places in every table.
ANYTHING, NOTHING, FIRST = range(3)

_RANK = {keyword: at for at, keyword in enumerate(CHECKED)}
# Fewer alternatives than this are tried one by one.
_INDEXED = 4


def nodes_of(root: Schema, steps: Steps) -> list[Node]:
    """Of a flat schema that is well formed. The root is `FIRST`."""
    parts, places = [root], {id(True): ANYTHING, id(False): NOTHING}

    def place(part: Any) -> int:
        if id(part := _behind(part, root)) not in places:
            places[id(part)] = FIRST + len(parts)
            parts.append(part)
        return places[id(part)]

    nodes: list[Node] = [{}, {"false": True}]
    # The list grows as it is read.
    for part in parts:
        node = with_children(
            {key: part[key] for key in sorted(part.keys() & _RANK, key=_RANK.__getitem__)},
            place,
            (dict, bool),
        )
        for keyword, value in node.items():
            if keyword in ("$ref", "$dynamicRef"):
                node[keyword] = place(target_of(value, root))
            elif keyword in ("const", "enum"):
                node[keyword] = dict.fromkeys(map(canonical, value if keyword == "enum" else [value]), 0)
            elif keyword == "type":
                node[keyword] = as_list(value)
            elif keyword in ("anyOf", "oneOf"):
                node[keyword] = [value, None]
                with suppress(OutOfSteps):
                    node[keyword] = [
                        value,
                        _index([_behind(each, root) for each in part[keyword]], value, root, steps),
                    ]
        nodes.append(node)
    return nodes


def canonical(value: object) -> str:
    """The same text for values that JSON Schema takes as equal."""
    if isinstance(value, str):
        return '"' + value
    text = msgspec.json.encode(value, order="sorted")
    return msgspec.json.encode(_WHOLE_AS_INTEGERS.decode(text)).decode()


_WHOLE_AS_INTEGERS = msgspec.json.Decoder(
    float_hook=lambda text: (
        int(number) if (number := float(text)).is_integer() and abs(number) < 2**64 else number
    )
)


def _behind(part: Any, root: Schema) -> Any:
    """What it refers to, if it does nothing else."""
    return target_of(part["$ref"], root) if isinstance(part, dict) and part.keys() == {"$ref"} else part


def _index(options: list[Any], places: list[int], root: Schema, steps: Steps) -> list[Any] | None:
    """The key that tells them apart (None for the value itself), the places for each value, and the rest."""
    if len(options) < _INDEXED:
        return None
    tags = [_tags(option, root, steps) for option in options]
    if not (common := Counter(key for each in tags for key in each).most_common(1)):
        return None
    key, rest = common[0][0], []
    by_value: dict[str, list[int]] = {}
    for place, each in zip(places, tags, strict=True):
        if key not in each:
            rest.append(place)
            continue
        steps.spend(2 * len(each[key]) + len(msgspec.json.encode(each[key])))
        for value in dict.fromkeys(map(canonical, each[key])):
            by_value.setdefault(value, []).append(place)
    return [key, by_value, rest]


def _tags(option: Any, root: Schema, steps: Steps) -> dict[str | None, list[Any]]:
    """The values that an alternative lists, for each of its keys and for itself."""
    if not isinstance(option, dict):
        return {}
    steps.spend(1 + len(members := option.get("properties", {})))
    parts = {None: option} | {key: _behind(member, root) for key, member in members.items()}
    return {key: values for key, part in parts.items() if isinstance(part, dict) and (values := listed(part))}
