"""Triton's entry to the decoder. It only translates; the work is in `weir_decoder.service`."""

import logging
from typing import Any

import triton_python_backend_utils as pb

from weir_decoder.decoder import Decoder
from weir_decoder.service.inputs import Call
from weir_decoder.service.metrics import METRICS, Meter, Metric
from weir_decoder.service.service import Service
from weir_protocol.errors import WeirError
from weir_protocol.settings.triton import model_settings, readable
from weir_protocol.tensors import TritonResponder


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
        self._families = {
            name: pb.MetricFamily(name=name, description=description, kind=getattr(pb.MetricFamily, kind))
            for name, kind, description in METRICS.values()
        }
        self._metrics = {name: family.Metric(labels={}) for name, family in self._families.items()}
        try:
            settings = model_settings(arguments)
            self._service = Service(lambda: Decoder(settings), settings.server, Meter(self._update))
        except WeirError as error:
            raise pb.TritonModelException(readable(error.written())) from None

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
            outputs = frozenset(request.requested_output_names())
            call = Call(inputs, request.parameters(), request.request_id(), outputs)
            self._service.submit(call, TritonResponder(pb, request))

    def finalize(self) -> None:
        self._service.close()
        # Triton wants metrics deleted before their families.
        self._metrics.clear()
        self._families.clear()

    def _update(self, metric: Metric, value: float) -> None:
        target = self._metrics[metric.name]
        (target.set if metric.kind == "GAUGE" else target.increment)(value)
