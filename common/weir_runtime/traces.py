"""Turns OpenTelemetry on where its variables ask for it. Otherwise none of it is imported."""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weir_runtime.spans import SpanRecorder

log = logging.getLogger("weir")

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
# The names under which the SDK's packages register their exporters.
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}

# This process's, like its log. None while traces are off.
recorder: "SpanRecorder | None" = None


def start_traces(model: str = "") -> None:
    """A fault in their configuration is logged, and costs only the traces."""
    global recorder
    try:
        if exporters := _exporters():
            from weir_runtime.spans import SpanRecorder

            recorder = SpanRecorder(exporters, model)
    except ImportError as error:
        log.warning('traces are off, since %s is missing: pip install "triton-weir[otel]"', error.name)
    # An exporter raises what it likes for a bad variable.
    except Exception as error:
        log.warning("traces are off: %s", error)


def stop_traces() -> None:
    global recorder
    if stopping := recorder:
        recorder = None
        stopping.close()


def _exporters() -> list[str]:
    if _first("OTEL_SDK_DISABLED") == "true":
        return []
    stated = _first("OTEL_TRACES_EXPORTER") or ("otlp" if _first(*_ENDPOINTS) else "none")
    names = [name for name in map(str.strip, stated.split(",")) if name not in ("", "none")]
    protocol = _first(*_PROTOCOLS) or "http/protobuf"
    if "otlp" in names and protocol not in _OTLP_EXPORTERS:
        raise ValueError(f"{_PROTOCOLS[1]} must be {' or '.join(_OTLP_EXPORTERS)}, not {protocol!r}")
    return [_OTLP_EXPORTERS[protocol] if name == "otlp" else name for name in names]


def _first(*variables: str) -> str:
    """An empty one counts as unset."""
    return next(filter(None, (os.environ.get(name, "").strip().lower() for name in variables)), "")
