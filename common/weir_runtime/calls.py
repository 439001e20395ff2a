"""One model's call to another, or to itself, through Triton."""

from typing import Any

from weir_protocol.tensors import strings


def call_model(pb: Any, model: str, name: str, value: bytes) -> None:
    """Send one string input, and wait for the end of the answer. Raises Triton's error if it has one."""
    inputs = [pb.Tensor(name, strings(value))]
    request = pb.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=[])
    for response in request.exec(decoupled=True):
        if response.has_error():
            raise pb.TritonModelException(response.error().message())
