"""Clients of other HTTP versions, and more clients than the shim has files."""

import json
import socket
from collections import Counter
from contextlib import ExitStack
from http.client import HTTPResponse

import httpx
import pytest

from harness.servers import wait_for
from tests.faults.clients import MESSAGES, health
from tests.faults.rig import lone_shim
from weir_runtime.resources import raise_file_limit

BODY = json.dumps({"messages": MESSAGES, "replay": {"text": "Fine."}}).encode()
STREAM = BODY[:-1] + b', "stream": true}'
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)


def post(body, headers=b"", version=b"1.1"):
    length = b"" if b"chunked" in headers else b"Content-Length: %d\r\n" % len(body)
    return b"POST /v1/chat/completions HTTP/%b\r\nHost: localhost\r\n%b%b\r\n%b" % (
        version,
        headers,
        length,
        body,
    )


def response_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


@pytest.mark.parametrize(
    "sent",
    [
        post(BODY, OFFER),
        post(b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY), OFFER + b"Transfer-Encoding: chunked\r\n"),
        post(BODY, b"Connection: upgrade\r\nUpgrade: websocket\r\n"),
        post(STREAM, OFFER),
    ],
    ids=["h2c", "chunked", "websocket", "stream"],
)
def test_an_offer_of_another_protocol_is_ignored(planted, sent):
    with connect(planted) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for pieces in ([sent], [sent[at : at + 7] for at in range(0, len(sent), 7)], [sent]):
            for piece in pieces:
                connection.sendall(piece)
            status, body = response_on(connection)
            assert (status, b"Fine" in body) == (200, True)


def test_a_request_for_a_tunnel_is_refused(planted):
    with connect(planted) as connection:
        connection.sendall(b"CONNECT /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert response_on(connection)[0] == 400


@pytest.mark.parametrize(("body", "ending"), [(BODY, b"}"), (STREAM, b"data: [DONE]\n\n"), (b"{", b"}")])
def test_an_http_1_0_client_gets_no_chunks(planted, body, ending):
    with connect(planted) as connection:
        connection.sendall(post(body, version=b"1.0"))
        head, _, rest = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert b"transfer-encoding" not in head
    assert rest.startswith((b"{", b"data: {", b": ping"))
    assert rest.endswith(ending)
    assert "Exception in ASGI" not in planted.log


def crowd(shim, count):
    """The statuses of that many clients, which all connect before any asks."""
    raise_file_limit()
    wait_for(lambda: health(shim) == 200, seconds=60, every=0.2)
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(shim)) for _ in range(count)]
        for connection in connections:
            connection.sendall(b"GET /version HTTP/1.1\r\nHost: localhost\r\n\r\n")
        responses = [response_on(connection) for connection in connections]
        connections[0].sendall(post(BODY))
        assert response_on(connections[0])[0] == 200
    assert all(b"too many open connections" in body for status, body in responses if status != 200)
    return Counter(status for status, _ in responses)


def test_a_soft_limit_on_files_is_raised(planted, tmp_path):
    with lone_shim(planted.grpc, tmp_path, before="ulimit -Sn 1024") as shim:
        assert crowd(shim, 1200) == {200: 1200}


def test_past_the_hard_limit_on_files_each_client_gets_503(planted, tmp_path):
    with lone_shim(planted.grpc, tmp_path, before="ulimit -n 1024", shim_workers=1) as shim:
        statuses = crowd(shim, 1100)
        assert set(statuses) == {200, 503}
        assert statuses[200] > 850
        wait_for(lambda: health(shim) == 200)
        assert shim.log.count("limit of 1024 open files") == 1


def test_a_key_that_takes_every_connection_leaves_another_its_share(planted, tmp_path):
    def status(connection, key):
        connection.sendall(b"GET /version HTTP/1.1\r\nHost: localhost\r\nx-api-key: %b\r\n\r\n" % key)
        return response_on(connection)[0]

    with (
        lone_shim(planted.grpc, tmp_path, before="ulimit -n 256", shim_workers=1, api_key="a,b") as shim,
        ExitStack() as stack,
    ):
        wait_for(lambda: health(shim) == 200, seconds=60, every=0.2)
        taken = [
            Counter(status(stack.enter_context(connect(shim)), key) for _ in range(200))
            for key in (b"a", b"b")
        ]
        # A quarter of the files are kept free.
        assert taken == [{200: 192, 503: 8}, {200: 96, 503: 104}]
        assert health(shim) == 200
