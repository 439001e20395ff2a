"""Seeded JSON schemas within the default limits: hostile ones, honest large ones, and small random ones.

Each describes an object, so it serves as a tool's parameters and as a `response_format`.
"""

import json
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

Schema = dict[str, Any]

MOST_BYTES = 256 << 10
TEXT: Schema = {"type": "string"}
WHOLE: Schema = {"type": "integer"}


class Case(NamedTuple):
    schema: Schema
    # An honest case's fit its schema. A hostile one's are the dearest to check.
    arguments: dict[str, Any]


# From a count of parts to a case whose size grows with it.
Family = Callable[[int], Case]


def hostile(random: Random, size: int = MOST_BYTES) -> tuple[str, Case]:
    """A family's name, and a case of between a kilobyte and `size` bytes."""
    return _drawn(HOSTILE, random, size)


def honest(random: Random, size: int = MOST_BYTES) -> tuple[str, Case]:
    return _drawn(HONEST, random, size)


def _drawn(families: dict[str, Family], random: Random, size: int) -> tuple[str, Case]:
    name = random.choice(list(families))
    return name, sized(families[name], random.choice([size, random.randint(min(1024, size), size)]))


def sized(family: Family, size: int) -> Case:
    """Nearly the family's largest case of at most this many bytes, or else its smallest."""
    count = 2
    while size_of(family(2 * count).schema) <= size:
        count *= 2
    larger = (family(count + count * eighths // 8) for eighths in range(7, 0, -1))
    return next((case for case in larger if size_of(case.schema) <= size), None) or family(count)


def size_of(value: object) -> int:
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


def record(**properties: Any) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _ref(name: object) -> Schema:
    return {"$ref": f"#/$defs/d{name}"}


def _defs(parts: list[Any]) -> Schema:
    return {"$defs": {f"d{at}": part for at, part in enumerate(parts)}}


def _each(count: int, make: Callable[[int], Any]) -> dict[str, Any]:
    return {f"k{at}": make(at) for at in range(count)}


def _words(count: int) -> list[str]:
    return [f"k{at}" for at in range(count)]


def _nested(levels: int, inner: Any, wrap: Callable[[Any], Any]) -> Any:
    for _ in range(levels):
        inner = wrap(inner)
    return inner


def _one(schema: Schema, value: object, definitions: list[Any] | None = None) -> Case:
    return Case(record(v=schema) | (_defs(definitions) if definitions else {}), {"v": value})


def _chain(link: Callable[[Schema], Schema], value: object, last: Schema = TEXT) -> Family:
    """Definitions that each hold references to the next."""
    return lambda count: _one(_ref(0), value, [*(link(_ref(at + 1)) for at in range(count)), last])


def _doubling(link: Callable[[Schema], Schema], value: object, last: Schema = TEXT) -> Family:
    """Chains that are short enough to pass a limit on their length."""

    def family(count: int) -> Case:
        links = [last if at % 40 == 39 or at == count else link(_ref(at + 1)) for at in range(count + 1)]
        starts = _each(count // 40 + 1, lambda at: _ref(40 * at))
        return Case(record(**starts) | _defs(links), dict.fromkeys(starts, value))

    return family


def _twice(keyword: str) -> Callable[[Schema], Schema]:
    return lambda inner: {keyword: [inner | {"minLength": 0}, inner | {"minLength": 1}]}


def _names_doubling(count: int) -> Case:
    schema, _ = _doubling(lambda inner: {"allOf": [inner, inner]}, 0, {"enum": ["a"]})(count)
    return Case({"type": "object", "propertyNames": _ref(0), "$defs": schema["$defs"]}, {"a": 1})


def _maps(count: int) -> Case:
    def wrap(inner: Schema) -> Schema:
        return {"type": "object", "propertyNames": _ref(0), "additionalProperties": inner}

    value = _nested(6, 1, lambda inner: {"k0": inner})
    return _one(_nested(6, WHOLE, wrap), value, [{"enum": _words(count)}])


def _fan_in(wrap: Callable[[int], Schema], target: Callable[[int], Schema], value: object) -> Family:
    """Many parts, no two alike, that all refer to one large definition."""
    return lambda count: Case(
        {"type": "object", "properties": _each(count, wrap)} | _defs([target(count)]),
        _each(min(count, 200), lambda at: value),
    )


def _into_a_list(count: int) -> Case:
    schema, arguments = _one(_ref(0), 1, [{"anyOf": [{"$ref": "#/x/0"}] * count}])
    return Case(schema | {"x": [{"const": 1}] + [0] * 10 * count}, arguments)


def _subsets(count: int) -> Case:
    """Each sequence of keys leads to another set of definitions."""
    first = {"properties": {"a": {"allOf": [_ref(0), _ref(1)]}, "b": _ref(0)}}
    rest = [{"properties": dict.fromkeys("ab", _ref(at % 30 + 1))} for at in range(1, 30)]
    padding = {"enum": _words(count)}
    value = _nested(30, {}, lambda inner: {"a": inner})
    return _one(_ref(0) | {"additionalProperties": padding}, value, [first, *rest, {}])


def _pattern(pattern: Callable[[int], str], text: str) -> Family:
    return lambda count: _one(TEXT | {"pattern": pattern(count), "description": " " * count}, text)


_AB = "".join(Random(0).choices("ab", k=20_000))
_WIDE = _each(500, lambda at: {"a": at})

HOSTILE: dict[str, Family] = {
    **{f"{keyword} doubling": _doubling(_twice(keyword), 1) for keyword in ("allOf", "anyOf", "oneOf")},
    "if doubling": _doubling(lambda inner: {"if": inner, "then": inner, "else": inner}, 1),
    "not doubling": _doubling(lambda inner: {"not": {"allOf": [inner, inner]}}, 1),
    "member doubling": _doubling(lambda inner: record(a=inner, b=inner), {"a": {}, "b": {}}),
    "unevaluated doubling": _doubling(
        lambda inner: {"anyOf": [inner, inner], "unevaluatedProperties": False}, _WIDE, {"properties": _WIDE}
    ),
    "propertyNames doubling": _names_doubling,
    "maps of enum keys": _maps,
    "references into a list": _into_a_list,
    "subsets of definitions": _subsets,
    "chain of references": _chain(lambda inner: inner, "a"),
    "chain of objects": _chain(lambda inner: record(a=inner), _nested(150, {}, lambda inner: {"a": inner})),
    "chain of deep lists": _chain(lambda inner: _nested(80, inner, lambda each: {"items": each}), [[[]]]),
    "cycle of references": lambda count: _one(_ref(0), 1, [_ref((at + 1) % count) for at in range(count)]),
    "cycle of alternatives": lambda count: _one(
        _ref(0), 1, [{"anyOf": [_ref((at + 1) % count), _ref(0), TEXT]} for at in range(count)]
    ),
    "shared enum": _fan_in(lambda at: _ref(0) | {"maxLength": 9 + at}, lambda n: {"enum": _words(n)}, "k1"),
    "shared keys": _fan_in(
        lambda at: {"propertyNames": _ref(0), "maxProperties": at}, lambda n: {"enum": _words(n)}, {}
    ),
    "shared object": _fan_in(
        lambda at: _ref(0) | {"properties": {f"x{at}": {}}},
        lambda count: {"properties": _each(count, lambda at: {"const": at})},
        {"k1": 1},
    ),
    "shared alternatives": _fan_in(
        lambda at: {"anyOf": [_ref(0), {"const": at}, TEXT]},
        lambda count: {"anyOf": [{"type": "integer", "maximum": -at} for at in range(count)]},
        7,
    ),
    "product of alternatives": lambda count: _one(
        {"allOf": [{"anyOf": [record(**{f"{key}{at}": {}}) for key in "ab"]} for at in range(count)]}, {}
    ),
    "wide allOf": lambda count: Case({"allOf": [record(**{key: {}}) for key in _words(count)]}, _WIDE),
    "wide anyOf": lambda count: _one(
        {"items": {"anyOf": [{"maximum": -at} for at in range(count)] + [WHOLE]}}, list(range(1000, 3000))
    ),
    "two enums of lists": lambda count: _one(
        {"allOf": [{"enum": [[sign * at] for at in range(count)]} for sign in (1, -1)]}, [0]
    ),
    "long tuple": lambda count: _one({"prefixItems": [record(a={})] * count}, [{"a": 1}] * 500),
    "unique items": lambda count: _one(
        {"allOf": [{"uniqueItems": True, "maxItems": 9999 + at} for at in range(count)]},
        [[at, 0.5] for at in range(2000)],
    ),
    "many contains": lambda count: _one(
        {"allOf": [{"contains": {"minimum": -at}} for at in range(count)]}, list(range(2000))
    ),
    "many multiples": lambda count: _one(
        {"items": {"anyOf": [{"multipleOf": (at + 7) * 1.1e-300} for at in range(count)]}}, [1e300] * 50
    ),
    "long name": lambda count: Case(
        {"properties": {"n" * 20 * count: {"properties": _each(count, lambda at: {})}}}, {}
    ),
    "long id": lambda count: Case(
        {"$id": "urn:" + "a/" * 10 * count, "properties": _each(count, lambda at: {"$id": f"{at}"})}, {}
    ),
    "deep and wide": lambda count: _one(
        _nested(45, {"enum": _words(count)}, lambda inner: {"anyOf": [inner, {"type": "null"}]}), "k1"
    ),
    "many patterns": lambda count: _one(
        {"anyOf": [TEXT | {"pattern": rf"^\p{{L}}{{9}}{at}"} for at in range(count)]}, "a"
    ),
    "many patterns of keys": lambda count: Case(
        {
            "properties": _each(count, lambda at: {}),
            "patternProperties": {f"^x{at}$": WHOLE for at in range(count)},
        },
        {f"y{at}": {} for at in range(500)},
    ),
    "pattern of many states": _pattern(lambda count: "[ab]*a[ab]{5000}c", _AB),
    "pattern with a hidden count": _pattern(lambda count: "[ab]*a([ab[)(]]{70}[[a])(]?){70}c", _AB),
    "pattern that backtracks": _pattern(lambda count: r"^(a|b|ab|ba)*(?=.*a.{99}c)\1", _AB),
    "pattern that folds case": _pattern(lambda count: "(?i)" + "[ -\U0010ffff]" * count, "a"),
    "pattern with open braces": _pattern(lambda count: r"\p{" * count, "a"),
    "pattern with open sets": _pattern(lambda count: "[[:alpha:]]" + "[\\\\" * count, "a"),
}


def _model(at: int, count: int) -> Schema:
    """As pydantic writes one. It refers to models further on, some of which many others share."""
    later = [each for each in (2 * at + 1, 2 * at + 2, count - 1 - at % 5) if at < each < count]
    links = {
        f"part{n}": {"anyOf": [_ref(each), {"type": "null"}], "default": None} for n, each in enumerate(later)
    }
    fields = {
        "kind": {"const": f"m{at}", "title": "Kind", "type": "string"},
        f"name{at}": {"description": f"The name of model {at}.", "maxLength": 80, "type": "string"},
        "tags": {"items": TEXT, "title": "Tags", "type": "array"},
    }
    return {"properties": fields | links, "required": ["kind"], "title": f"Model{at}", "type": "object"}


def _models(count: int) -> Case:
    value = {"kind": "m0", "name0": "Ada", "part0": {"kind": "m1", "tags": ["a"], "part1": None}}
    return _one(_ref(0), value, [_model(at, count) for at in range(count)])


def _union(count: int) -> Case:
    items = {"oneOf": [_ref(at) for at in range(count)], "discriminator": {"propertyName": "kind"}}
    models = [record(kind={"const": f"m{at}"}, size=WHOLE, **{f"k{at}": TEXT}) for at in range(count)]
    value = [{"kind": f"m{at}", "size": at, f"k{at}": "a"} for at in range(count)][-10:]
    return _one({"type": "array", "items": items}, value, models)


def _form(count: int) -> Case:
    kinds = [
        (TEXT | {"format": "date"}, "2024-02-29"),
        (TEXT | {"pattern": "^[A-Z]{2}-[0-9]+$"}, "AB-12"),
        (WHOLE | {"minimum": 0, "maximum": 99}, 7),
        ({"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 4}, ["red"]),
    ]
    fields = _each(count, lambda at: kinds[at % 4][0] | {"description": f"Field {at} of the form. " * 8})
    return Case({"type": "object", "properties": fields}, _each(min(count, 40), lambda at: kinds[at % 4][1]))


HONEST: dict[str, Family] = {
    "models with shared definitions": _models,
    "tagged union": _union,
    "form": _form,
    "large enum": lambda count: Case(
        record(start=_ref(0), stops={"type": "array", "items": _ref(0)})
        | _defs([TEXT | {"enum": [f"Region/Place_{at}" for at in range(count)]}]),
        {"start": "Region/Place_1", "stops": [f"Region/Place_{count - 1}"] * 50},
    ),
    "titled enum": lambda count: _one(
        {"oneOf": [{"const": f"k{at}", "title": f"Choice number {at}"} for at in range(count)]},
        f"k{count - 1}",
    ),
    "map of enum keys": lambda count: _one(
        {"type": "object", "propertyNames": {"enum": _words(count)}, "additionalProperties": WHOLE}, {"k1": 1}
    ),
}

_KEYS = ("a", "b", "ab", "c")
_SCALARS = (None, True, False, 0, 1, 1.0, 2, 2.5, -3, 0.3, "", "a", "ab", "1", "é", "2024-02-29")


def small_value(random: Random, depth: int = 2) -> Any:
    """From so few parts that it often fits a `small_schema`."""
    kind, count = random.randrange(4 if depth else 2), random.randrange(4)
    if kind == 2:
        return [small_value(random, depth - 1) for _ in range(count)]
    if kind == 3:
        return {key: small_value(random, depth - 1) for key in random.sample(_KEYS, count)}
    return random.choice(_SCALARS)


def small_schema(random: Random) -> Schema:
    """Well formed, with any keywords of draft 2020-12. Its one member is `v`."""

    def part(depth: int, references: list[Schema]) -> Any:
        def same() -> Any:
            return part(depth - 1, references)

        def inside() -> Any:
            # Only here may a definition refer to itself, or a check would never end.
            return part(depth - 1, [_ref(0), _ref(1)])

        def keys() -> list[str]:
            return random.sample(_KEYS, random.randint(1, 2))

        def tagged() -> list[Any]:
            key = random.choice([None, "a"])
            tags = [{"enum": random.sample(_SCALARS, 2)} for _ in range(4)]
            return [*({"properties": {key: tag}} if key else tag for tag in tags), same()]

        makers: dict[tuple[str, ...], Callable[[], Any]] = {
            ("type",): lambda: random.choice(
                ["string", "integer", "number", "array", "object", ["null", "boolean"]]
            ),
            ("const",): lambda: small_value(random, 1),
            ("enum",): lambda: [small_value(random, 1) for _ in range(4)],
            ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"): lambda: random.choice(
                [0, 1, 2.5]
            ),
            ("multipleOf",): lambda: random.choice([2, 0.5, 0.1]),
            ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"): lambda: (
                random.randrange(3)
            ),
            ("pattern",): lambda: random.choice(["^a", "b$", r"^\d", "^(?!a)", "^.$"]),
            ("format",): lambda: "date",
            ("uniqueItems",): lambda: True,
            ("required",): keys,
            ("dependentRequired",): lambda: {"a": keys()},
        }
        if depth:
            makers |= {
                ("properties",): lambda: {key: inside() for key in keys()},
                ("patternProperties",): lambda: {key: inside() for key in keys()},
                ("dependentSchemas",): lambda: {"a": same()},
                ("additionalProperties", "propertyNames"): inside,
                ("unevaluatedProperties", "unevaluatedItems"): inside,
                ("items", "contains"): inside,
                ("minContains", "maxContains"): lambda: random.randrange(3),
                ("prefixItems",): lambda: [inside(), inside()],
                ("allOf", "anyOf", "oneOf"): lambda: [same(), same()],
                ("anyOf", "oneOf"): tagged,
                ("not", "if"): same,
                ("if", "then", "else"): same,
            }
        if random.random() < 0.1:
            return random.random() < 0.5
        chosen = random.sample(list(makers), random.randint(1, 1 + 2 * depth))
        found = {random.choice(keywords): makers[keywords]() for keywords in chosen}
        return found | (random.choice(references) if references and random.random() < 0.2 else {})

    return record(v=part(2, [_ref(0), _ref(1)])) | _defs([part(1, [_ref(1)]), part(1, [])])
