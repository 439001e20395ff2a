"""Triton's entry to the decoder. It only translates; the work is in `weir_decoder.service`."""

import os
from functools import partial
from typing import Any

import triton_python_backend_utils as pb

from weir_decoder.decoder import Decoder
from weir_decoder.service.inputs import RawRequest
from weir_decoder.service.metrics import METRICS, MetricsReporter
from weir_decoder.service.service import DecoderService
from weir_engine.files.hub import use_cache_if_hub_is_down
from weir_protocol.errors import WeirError
from weir_protocol.tensors import DECODER
from weir_runtime.calls import call_model
from weir_runtime.folders import check_shared_memory, find_kernel_caches
from weir_runtime.lifecycle import END_STREAMS, REFUSE_REQUESTS, on_signals
from weir_runtime.logs import start_logging
from weir_runtime.metrics import TritonMetrics
from weir_runtime.parameters import metric_labels, model_settings, readable
from weir_runtime.responder import TritonResponder
from weir_runtime.traces import start_traces, stop_traces
from weir_runtime.watchdog import Watchdog


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        start_logging()
        find_kernel_caches()
        self._metrics = TritonMetrics(pb, METRICS, metric_labels(arguments, DECODER))
        try:
            settings = model_settings(arguments, DECODER)
            check_shared_memory(settings.limits)
            use_cache_if_hub_is_down(settings.engine.model)
            metrics, name = MetricsReporter(self._metrics), readable(arguments["model_name"])
            # The watchdog then ends Triton. Where it may not, the process stays, to refuse requests.
            give_up = partial(os._exit, 1) if settings.server.kill_stuck_triton else lambda: None
            self._service = DecoderService(lambda: Decoder(settings), settings, metrics, name, give_up)
        except WeirError as error:
            error.message = readable(error.message)
            raise pb.TritonModelException(error.written()) from None
        start_traces(
            settings.server.served_model_name.partition(",")[0].strip() or readable(settings.engine.model)
        )
        on_signals({REFUSE_REQUESTS: self._service.refuse_requests, END_STREAMS: self._service.end_streams})
        probe = partial(call_model, pb, name, "query", b"info")
        self._watchdog = Watchdog(name, probe) if settings.server.kill_stuck_triton else None

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._service.submit(RawRequest.from_triton(request), TritonResponder(pb, request))

    def finalize(self) -> None:
        if self._watchdog:
            self._watchdog.dismiss()
        self._service.close()
        stop_traces()
        self._metrics.close()
