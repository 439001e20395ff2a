"""Plain tritonclient, with nothing of Weir's SDK."""

import json
import queue
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


class Call:
    def __init__(self, results):
        self._results = results

    def __iter__(self):
        """Each response's outputs, as lists. An error is raised."""
        while True:
            result, error = self._results.get(timeout=120)
            if error:
                raise error
            response = result.get_response()
            if response.outputs:
                yield {output.name: _plain(result.as_numpy(output.name)) for output in response.outputs}
            if response.parameters["triton_final_response"].bool_param:
                return


def _plain(array):
    return [value.decode() if isinstance(value, bytes) else value for value in array.tolist()]


def _input(name, value):
    if name == "input_ids":
        array = np.array(value, np.int32)
    elif isinstance(value, bool):
        array = np.array([value])
    else:
        array = np.array([value if isinstance(value, str | bytes) else json.dumps(value)], np.object_)
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


@contextmanager
def calling(server, model="chat", *, outputs=None, parameters=None, request_id="", **inputs):
    """A request under way. To leave the block cancels it."""
    results = queue.SimpleQueue()
    with triton.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: results.put((result, error)))
        client.async_stream_infer(
            model,
            [_input(name, value) for name, value in inputs.items()],
            outputs=outputs and [triton.InferRequestedOutput(name) for name in outputs],
            parameters=parameters,
            request_id=request_id,
            enable_empty_final_response=True,
        )
        try:
            yield Call(results)
        finally:
            client.stop_stream(cancel_requests=True)


def infer(server, model="chat", **arguments):
    with calling(server, model, **arguments) as call:
        return list(call)
