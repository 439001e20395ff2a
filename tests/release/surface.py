"""Describes the public surface of whichever Weir is imported, as JSON."""

import importlib
import inspect
import json
import re
import typing
from contextlib import suppress
from types import NoneType, UnionType

import httpx
import msgspec.inspect
import typer

import weir
from weir.cli import app
from weir.shim.app import create_app
from weir_protocol.options import read_options
from weir_protocol.settings import GROUPS

LOWER_BOUNDS = ("ge", "gt", "min_length", "min")
UPPER_BOUNDS = ("le", "lt", "max_length", "max")

# What one step tells the other about a request, which no document describes.
_PRIVATE_TYPES = {"opening", "header"}
_PROTOCOLS = {"__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"}
_SPELLINGS = [
    {"max_completion_tokens": 5},
    {"logprobs": True, "top_logprobs": 3},
    {"logprobs": False},
    {"stop": "END"},
    {"temperature": "0.5"},
    {"temperature": None},
    {"guards": False},
    {"not_an_option": 1},
]


def describe(checkout, server, import_paths):
    return {
        "names": {name: _thing(getattr(weir, name)) for name in weir.__all__},
        "import_paths": {path: _thing(found) for path in import_paths if (found := _imported(path))},
        "commands": {name: _command(it) for name, it in typer.main.get_command(app).commands.items()},
        "settings": {name: it for group in GROUPS.values() for name, it in _struct(group)["fields"].items()},
        # The options themselves are under `names`, as the fields of `Options`.
        "option_spellings": {json.dumps(given): _json(read_options(given)) for given in _SPELLINGS},
        "tensors": {model: _tensors(server, model) for model in ("chat", "decoder", "postprocess")},
        "metrics": _metrics(server),
        "routes": _routes(server),
        "balancer": _balancer((checkout / "deploy" / "haproxy.cfg").read_text()),
    }


def documented_paths(checkout):
    pages = "\n".join(page.read_text() for page in (checkout / "README.md", *checkout.glob("docs/*.md")))
    return sorted(set(re.findall(r"\bweir(?:_[a-z]+)?(?:\.[a-z_]+)*\.[A-Z]\w+", pages)))


def _imported(path):
    module, _, name = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError:
        return None


def _json(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def _thing(thing):
    if inspect.isfunction(thing):
        return _function(thing)
    if not inspect.isclass(thing):
        return {"one_of": [str(member) for member in typing.get_args(thing)]}
    found = {"methods": _methods(thing)}
    if issubclass(thing, msgspec.Struct):
        found |= _struct(thing) | {"frozen": thing.__struct_config__.frozen}
    if issubclass(thing, Exception):
        found["attributes"] = sorted(vars(thing("")))
        found["bases"] = [base.__name__ for base in thing.__mro__[1:]]
    return found


def _methods(kind):
    found = {}
    for name in dir(kind):
        if name in _PROTOCOLS or not name.startswith("_"):
            member = inspect.getattr_static(kind, name)
            if isinstance(member, property):
                found[name] = {"kind": "property"}
            elif inspect.isfunction(function := getattr(member, "__func__", member)):
                found[name] = _function(function) | ({} if function is member else {"kind": "on the class"})
    return found


def _function(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        "kind": "coroutine" if inspect.iscoroutinefunction(function) else "function",
        "positional": [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD],
        "keywords": [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)],
        "required": [
            p.name
            for p in parameters
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ],
        "defaults": {p.name: repr(p.default) for p in parameters if p.default is not p.empty},
    }


def _struct(kind):
    info = msgspec.inspect.type_info(kind)
    if info.array_like:
        return _array(kind, info.fields)
    parameters = inspect.signature(kind).parameters.values()
    return {
        "positional": [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY],
        "required": [field.name for field in info.fields if field.required],
        "order": [field.name for field in info.fields],
        "fields": {field.name: _field(field) for field in info.fields},
    }


def _array(kind, fields):
    """Its JSON has no names, so a field may be renamed if a property keeps the old attribute."""
    places = {object(): place for place in range(len(fields))}
    sample = kind(*places)
    found = {}
    for name in dir(kind):
        # A property that computes something cannot work on these stand-ins.
        with suppress(AttributeError, TypeError, KeyError):
            place = places[getattr(sample, name)]
            found[name] = {"place": place} | _field(fields[place])
    return {
        "required": [place for place, field in enumerate(fields) if field.required],
        "array": dict(sorted(found.items(), key=lambda entry: entry[1]["place"])),
    }


def _field(field):
    found = {} if field.encode_name == field.name else {"json_name": field.encode_name}
    if not field.required:
        made = field.default_factory is not msgspec.NODEFAULT
        found["default"] = _json(field.default_factory() if made else field.default)
    if field.name not in _PRIVATE_TYPES:
        found["accepts"] = _accepts(field.type)
    return found


def _accepts(info):
    """A type by its JSON, with a key for each member of a union, so that a wider type only adds keys."""
    match info:
        case msgspec.inspect.Metadata():
            return _accepts(info.type)
        case msgspec.inspect.UnionType():
            members = [_accepts(member) for member in info.types]
            merged = {key: value for member in members for key, value in member.items()}
            values = [value for member in members for value in member.get("one_of", ())]
            return merged | ({"one_of": values} if values else {})
        case msgspec.inspect.LiteralType():
            return {"one_of": list(info.values)}
        case msgspec.inspect.StructType() if info.cls.__name__ in weir.__all__:
            return {info.cls.__name__: {}}
        case msgspec.inspect.StructType():
            return {"struct": _struct(info.cls)}
        case msgspec.inspect.CollectionType():
            return {"list": _accepts(info.item_type)}
        case msgspec.inspect.DictType():
            return {"dict": {"keys": _accepts(info.key_type), "values": _accepts(info.value_type)}}
    return {type(info).__name__.removesuffix("Type").lower(): _bounds(info)}


def _bounds(kind):
    found = {name: getattr(kind, name, None) for name in LOWER_BOUNDS + UPPER_BOUNDS}
    return {name: bound for name, bound in found.items() if bound is not None}


def _command(command):
    # Types and ranges come from the function, since typer's own record of them differs by version.
    hints = typing.get_type_hints(inspect.unwrap(command.callback), include_extras=True)
    return {
        "positional": [p.name for p in command.params if p.param_type_name == "argument"],
        "required": [p.opts[0] for p in command.params if p.required],
        "parameters": {
            flag: _parameter(p, *typing.get_args(hints[p.name]))
            for p in command.params
            for flag in (*p.opts, *p.secondary_opts)
        },
    }


def _parameter(parameter, kind, declaration):
    members = typing.get_args(kind) if isinstance(kind, UnionType) else [kind]
    return {
        "type": [member.__name__ for member in members if member is not NoneType],
        "default": parameter.default,
        "bounds": _bounds(declaration),
    }


def _tensors(server, model):
    config = httpx.get(f"{server.http}/v2/models/{model}/config", timeout=30).raise_for_status().json()
    return {
        "max_batch_size": config["max_batch_size"],
        "required": [tensor["name"] for tensor in config["input"] if not tensor["optional"]],
        **{
            side: {tensor["name"]: f"{tensor['data_type']} {tensor['dims']}" for tensor in config[side]}
            for side in ("input", "output")
        },
    }


def _metrics(server):
    page = httpx.get(server.metrics, timeout=30).raise_for_status().text
    found = {}
    for name, kind in sorted(re.findall(r"^# TYPE (weir_\w+) (\w+)$", page, re.MULTILINE)):
        labels = {}
        for series in re.findall(rf"^{name}(?:_bucket)?\{{(.*)\}} ", page, re.MULTILINE):
            for label, value in re.findall(r'(\w+)="(.*?)"', series):
                labels.setdefault(label, set()).add(value)
        found[name] = {"kind": kind, "labels": {label: sorted(labels[label]) for label in sorted(labels)}}
    return found


def _routes(server):
    """The app lists the paths, and the running shim says which methods each takes."""
    found = {}
    with httpx.Client(base_url=server.url, timeout=30) as http:
        for route in create_app(server.grpc).routes:
            path = re.sub(r"\{.*?\}", "{}", route.path)
            for method in ("GET", "HEAD", "POST"):
                if http.request(method, path.format(server.model)).status_code not in (404, 405):
                    found.setdefault(path, []).append(method)
    return found


def _balancer(config):
    config = re.sub(r"^\s*#.*", "", config, flags=re.MULTILINE)
    own = re.findall(r"setenv (\w+)", config)
    variables = re.findall(r"\$\{(\w+)(?:-([^}]*))?\}", config)
    return {
        "variables": {name: default for name, default in variables if name not in own},
        "request_headers": re.findall(r"req\.fhdr\(([\w-]+)\)", config),
        "response_headers": re.findall(r"http-response set-header ([\w-]+)", config),
    }
