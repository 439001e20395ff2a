"""An OpenTelemetry collector on loopback, which decodes real OTLP over HTTP and gRPC."""

import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from harness.servers import wait_for


class Collector:
    def __init__(self) -> None:
        self.url = self.grpc_url = ""
        self.exports: list[Any] = []
        # While it is clear, an export gets no answer.
        self.answering = threading.Event()
        self.answering.set()

    def spans(self) -> list[Any]:
        groups = [of for export in list(self.exports) for of in export.resource_spans]
        return [span for group in groups for scope in group.scope_spans for span in scope.spans]

    def trace(self, request_id: str) -> tuple[Any, dict[str, Any]]:
        """Waits for a request's one server span, and gives its children too, by name."""

        def found() -> list[Any]:
            return [span for span in self.spans() if attributes(span).get("weir.request.id") == request_id]

        wait_for(found)
        [root] = found()
        return root, {span.name: span for span in self.spans() if span.parent_span_id == root.span_id}

    def Export(self, request: Any, context: object = None) -> Any:
        self.exports.append(request)
        self.answering.wait()
        return otlp.ExportTraceServiceResponse()


def attributes(holder: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        held = getattr(value, kind := value.WhichOneof("value"))
        return [plain(each) for each in held.values] if kind == "array_value" else held

    return {each.key: plain(each.value) for each in holder.attributes}


def traceparent(sampled: bool = True) -> str:
    return f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-0{sampled:d}"


def parent_of(span: Any) -> str:
    """As the `traceparent` that it came from."""
    return f"00-{span.trace_id.hex()}-{span.parent_span_id.hex()}-01"


@contextmanager
def collecting() -> Iterator[Collector]:
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            with suppress(OSError):
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    over_grpc = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, over_grpc)  # type: ignore[no-untyped-call]
    collector.grpc_url = f"http://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    over_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as over_http:
        collector.url = f"http://127.0.0.1:{over_http.server_port}"
        threading.Thread(target=over_http.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield collector
        finally:
            collector.answering.set()
            over_http.shutdown()
            over_grpc.stop(0)
