"""The example of docs/triton.md, and the tables of tensors and metrics."""

import re
import shlex
from pathlib import Path

import httpx

from tests.ensemble.test_contract import CHAT_INPUTS, CHAT_OUTPUTS
from weir_decoder.service.metrics import METRICS

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "triton.md").read_text()


def example(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_curl_example_streams_to_a_finish(server):
    *_, url, _, body = shlex.split(example("sh"))
    reply = httpx.post(url.replace("http://127.0.0.1:8000", server.http), content=body, timeout=60)
    assert re.search('"finish_reason":"(stop|length)"', reply.text)


def test_every_tensor_and_metric_is_listed():
    names = [*CHAT_INPUTS, *CHAT_OUTPUTS, *(metric.name for metric in METRICS)]
    listed = re.findall(r"`(\w+)[`{]", PAGE + (DOCS / "operations.md").read_text())
    assert [name for name in names if name not in listed] == []
