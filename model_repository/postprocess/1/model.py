"""Triton's entry to postprocess. It only translates; the work is in `weir_postprocess.service`."""

from functools import partial
from typing import Any

import triton_python_backend_utils as pb

from weir_postprocess.service.backchannel import BackChannel
from weir_postprocess.service.dump import Dump
from weir_postprocess.service.service import METRICS, PostprocessService
from weir_protocol.errors import WeirError
from weir_protocol.tensors import POSTPROCESS
from weir_runtime.calls import call_model
from weir_runtime.logs import start_logging
from weir_runtime.metrics import TritonMetrics
from weir_runtime.parameters import metric_labels, model_settings, readable
from weir_runtime.responder import TritonResponder
from weir_runtime.traces import start_traces, stop_traces
from weir_runtime.watchdog import Watchdog


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        start_logging()
        start_traces()
        try:
            settings = model_settings(arguments, POSTPROCESS).server
            self._dump = dump = Dump(settings.dump) if settings.dump else None
        except WeirError as error:
            error.message = readable(error.message)
            raise pb.TritonModelException(error.written()) from None
        self._metrics = TritonMetrics(pb, METRICS, metric_labels(arguments, POSTPROCESS))
        name = readable(arguments["model_name"])
        # It is no frame, but an error is an answer too.
        probe = partial(call_model, pb, name, "frame", b"probe")
        self._watchdog = Watchdog(name, probe) if settings.kill_stuck_triton else None
        self._channel = BackChannel(_tell_decoder, dumping=dump is not None)
        self._service = PostprocessService(self._channel, self._metrics, dump)

    def execute(self, requests: list[Any]) -> None:
        before = self._service.open_replies
        for request in requests:
            frame = pb.get_input_tensor_by_name(request, "frame").as_numpy()[0]
            self._service.take(frame, request.parameters(), TritonResponder(pb, request))
        self._service.push_metrics()
        if self._watchdog and self._service.open_replies != before:
            self._watchdog.set_busy(self._service.open_replies > 0)

    def finalize(self) -> None:
        if self._watchdog:
            self._watchdog.dismiss()
        if self._dump:
            self._dump.close()
        self._service.close()
        self._channel.close()
        stop_traces()
        self._metrics.close()


def _tell_decoder(decoder: str, control: bytes) -> None:
    call_model(pb, decoder, "control", control)
