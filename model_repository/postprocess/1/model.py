"""Triton's entry to postprocess. It only translates; the work is in `weir_postprocess.service`."""

import re
from functools import partial
from typing import Any

import triton_python_backend_utils as pb

from weir_postprocess.service.backchannel import BackChannel
from weir_postprocess.service.dump import Dump
from weir_postprocess.service.service import CALL_OUTCOMES, GUARDS, INTERVENTIONS, PostprocessService
from weir_protocol.errors import WeirError
from weir_protocol.tensors import POSTPROCESS
from weir_runtime.calls import call_model
from weir_runtime.logs import DROPPED_LINES, DROPPED_LINES_HELP, dropped_lines, start_logging
from weir_runtime.parameters import metric_labels, model_settings, readable
from weir_runtime.responder import TritonResponder
from weir_runtime.watchdog import Watchdog

_STOPPING = re.compile("Server not ready|Server is stopping")
# Two counters, by their label and its value.
_LOG_DROPS, _DUMP_DROPS = ("process", POSTPROCESS), ("", "")


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        start_logging()
        try:
            settings = model_settings(arguments, POSTPROCESS).server
            self._dump = dump = Dump(settings.dump) if settings.dump else None
        except WeirError as error:
            error.message = readable(error.message)
            raise pb.TritonModelException(error.written()) from None
        own_labels = metric_labels(arguments, POSTPROCESS)
        self._families: list[Any] = []
        self._counters: dict[tuple[str, str], Any] = {}
        for name, description, label, values in (
            ("weir_guard_stops_total", "Choices cut by a guard", "guard", GUARDS),
            ("weir_interventions_total", "What Weir did to replies", "intervention", INTERVENTIONS),
            ("weir_tool_calls_total", "Tool calls sent to clients", "outcome", CALL_OUTCOMES),
            (DROPPED_LINES, DROPPED_LINES_HELP, "process", [POSTPROCESS]),
            ("weir_dropped_dump_records_total", "Records that could not be written", "", [""]),
        ):
            self._families.append(family := pb.MetricFamily(name, description, pb.MetricFamily.COUNTER))
            self._counters |= {
                (label, value): family.Metric(labels=({label: value} if label else {}) | own_labels)
                for value in values
            }
        self._drops = {_LOG_DROPS: 0, _DUMP_DROPS: 0}
        self._open_family = pb.MetricFamily(
            name="weir_open_replies", description="Replies that postprocess holds", kind=pb.MetricFamily.GAUGE
        )
        self._open = self._open_family.Metric(labels=own_labels)
        name = readable(arguments["model_name"])
        # It is no frame, but an error is an answer too.
        probe = partial(call_model, pb, name, "frame", b"probe")
        self._watchdog = Watchdog(name, probe) if settings.kill_stuck_triton else None
        self._channel = BackChannel(self._tell_decoder, dumping=dump is not None)
        self._service = PostprocessService(
            self._channel, lambda label, value: self._counters[label, value].increment(1), dump
        )

    def execute(self, requests: list[Any]) -> None:
        before = self._service.open_replies
        for request in requests:
            frame = pb.get_input_tensor_by_name(request, "frame").as_numpy()[0]
            self._service.take(frame, request.parameters(), TritonResponder(pb, request))
        if self._service.open_replies != before:
            self._open.set(self._service.open_replies)
            if self._watchdog:
                self._watchdog.set_busy(self._service.open_replies > 0)
        self._count_drops(_LOG_DROPS, dropped_lines())
        self._count_drops(_DUMP_DROPS, self._dump.dropped if self._dump else 0)

    def finalize(self) -> None:
        if self._watchdog:
            self._watchdog.dismiss()
        if self._dump:
            self._dump.close()
        self._channel.close()
        # Triton wants metrics deleted before their family.
        self._counters.clear()
        del self._open

    def _count_drops(self, counter: tuple[str, str], total: int) -> None:
        if more := total - self._drops[counter]:
            self._drops[counter] = total
            self._counters[counter].increment(more)

    def _tell_decoder(self, decoder: str, control: bytes) -> None:
        try:
            call_model(pb, decoder, "control", control)
        except pb.TritonModelException as error:
            # After SIGTERM, Triton drops each frame and tells no client.
            if self._watchdog and self._service.open_replies and _STOPPING.search(str(error)):
                self._watchdog.streams_are_stranded()
            raise
