"""`weir compare`, between Weir on real Triton and a stand-in for another server."""

import json
import os
import pty
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.servers import WEIR, free_ports
from tests.cli.commands.test_commands import weir
from tests.client.samples import CHAT_TOOLS, HELLO, call, replay
from tests.release.test_dump import VERSION_2
from weir_cli.comparison.faults import has_markup
from weir_cli.comparison.saved import chat_body
from weir_protocol.options import read_options
from weir_protocol.request import Request

KEY = "sk-0therServer"
WYE = call("gauge", river="Wye")


class Other(BaseHTTPRequestHandler):
    """Answers with the `status` and `data` in a request's `other`."""

    def do_GET(self):
        self.answer(200, {"data": [{"id": "first"}, {"id": "second"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self.answer(*body.get("other", says("Hi.")))

    def answer(self, status, data):
        if self.server.key and self.headers["authorization"] != f"Bearer {self.server.key}":
            status, data = 401, {"error": f"Bad key: {self.headers['authorization']}"}
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if isinstance(data, str) else "application/json")
        self.end_headers()
        self.wfile.write((data if isinstance(data, str) else json.dumps(data)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def other():
    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as server:
        server.url, server.key, server.bodies = f"http://127.0.0.1:{server.server_port}", "", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def says(content=None, *calls, finish_reason="stop"):
    functions = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    message = {"content": content, "tool_calls": functions}
    return [200, {"choices": [{"message": message, "finish_reason": finish_reason}]}]


def calls(name, arguments):
    return says(None, (name, arguments), finish_reason="tool_calls")


def body(text, other=None, **fields):
    """`text` is what Weir's model writes, and `other` the other server's answer."""
    return {"messages": HELLO, "tools": CHAT_TOOLS, **replay(text, **fields), "other": other or says(text)}


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


@pytest.fixture
def compare(server, other, tmp_path):
    def run(text, *flags, urls=(server.url, f"{other.url}/v1/"), **keywords):
        (file := tmp_path / "saved.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
        return weir("compare", file, *(f"--url={url}" for url in urls), *flags, **keywords)

    return run


@pytest.mark.parametrize("stream", [False, True])
def test_each_servers_faults_are_counted_and_the_differences_listed(compare, server, stream):
    bodies = [
        body(WYE, calls("gauge", '{ "river":"Wye" }')),
        body(WYE, calls("gauge", '{"river": 3}')),
        body(WYE, calls("gauge", '{"river": "Wye"')),
        body(WYE, calls("gage", '{"river": "Wye"}')),
        body(WYE, says(WYE)),
        body("It is \u2028 high."),
        body("It is", says("It is"), end="length"),
        body("Dry.", (500, {"error": {"message": "Out of memory"}})),
        body("", (400, {"message": "Too cold"}), temperature=-1),
    ]
    result = compare(lines(*(each | {"stream": stream} for each in bodies)), "--json")
    report = json.loads(result.stdout)
    counts = "requests", "errors", "calls", "valid_calls", "markup_in_answers", "cut_replies"
    ours, theirs = report["servers"]
    assert [[each[name] for name in counts] for each in (ours, theirs)] == [
        [9, 1, 5, 5, 0, 1],
        [9, 2, 4, 1, 1, 0],
    ]
    assert theirs["call_faults"] == {"type": 1, "not JSON": 1, "unknown tool": 1}
    assert (ours["url"], ours["models"], theirs["models"]) == (server.url, ["tiny"], ["first"])
    assert (ours["tokens_per_second"] > 0, theirs["tokens_per_second"]) == (True, None)
    assert (ours["median_first_token_seconds"] is not None) == stream
    assert {each["place"]: each["differs_in"] for each in report["differences"]} == {
        **{f"line {number}": "calls" for number in (2, 3, 4, 5)},
        "line 7": "finish_reason",
        "line 8": "error",
    }
    assert report["differences"][-1]["replies"][1]["error"] == "HTTP 500: Out of memory"
    [failure] = report["failures"]
    assert ("temperature" in failure["errors"][0], result.exit_code) == (True, 0)


BODIES = [body("Saône."), body(WYE, calls("gauge", '{"river": "Wye"}'))]
BATCH = [{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": each} for each in BODIES]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("\ufeff" + lines(*BODIES).replace("\n", "\r\n\r\n"), 2),
        (json.dumps(BODIES, indent=2), 2),
        ("\n".join(json.dumps(each, indent=2) for each in BODIES), 2),
        (json.dumps(BODIES[1], indent=2), 1),
        (lines(*BATCH), 2),
    ],
    ids=["windows", "array", "indented", "one", "batch"],
)
def test_requests_are_read_however_they_were_saved(compare, other, text, count):
    report = json.loads(compare(text, "--json", "--concurrency=1").stdout)
    assert other.bodies == [each | {"model": "first"} for each in BODIES[-count:]]
    assert ([each["valid_calls"] for each in report["servers"]], report["differences"]) == ([1, 1], [])


def test_a_dumps_requests_are_sent_once_each_with_their_tools(compare, other):
    result = compare(VERSION_2.read_bytes() + b'{"version":2,"ti', "--json")
    ours, _ = json.loads(result.stdout)["servers"]
    assert (ours["requests"], ours["errors"], ours["valid_calls"]) == (14, 0, 8)
    assert [each["n"] for each in other.bodies if "n" in each] == [3]
    assert (result.stderr.count("raw prompt"), "line 19: the record is cut off" in result.stderr) == (2, True)


def test_a_dumps_options_are_spelled_as_the_chat_api_has_them():
    fields = {
        "tools": CHAT_TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "gauge"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "response", "schema": {}}},
        "logprobs": True,
        "top_logprobs": 0,
        "logit_bias": {"7": 1.0},
        "stop": ["END"],
    }
    sent = chat_body(Request(messages=HELLO, options=read_options(fields | {"announce": True})))
    assert sent == fields | {"messages": HELLO, "stream": False}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no chat requests"),
        (lines(BODIES[0]) + '{"messages": [\n', "line 2: not JSON"),
        (lines(BODIES[0], {"prompt": "Hi"}), "line 2: not a chat completions request"),
        (json.dumps([BODIES[0], "Hi"]), "item 2: a request must be a JSON object"),
        (lines({"framing": None}), "line 1: not a dump record"),
        ("[" * 100_000, "line 1: not JSON"),
        (lines(*BODIES).encode("utf-16"), "save it as UTF-8"),
    ],
    ids=["empty", "cut", "completion", "string", "record", "deep", "utf-16"],
)
def test_a_bad_file_is_refused_before_anything_is_sent(compare, other, text, cause):
    result = compare(text)
    assert (result.exit_code, cause in result.stderr, other.bodies) == (1, True, [])


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ([], "must be given twice"),
        (["http://127.0.0.1:{dead}"], "does not answer"),
        (["127.0.0.1:{dead}"], "such as http://"),
        (["http://me:" + KEY + "@127.0.0.1:{dead}"], "takes no password"),
    ],
)
def test_a_bad_address_is_named_before_anything_is_sent(compare, other, urls, cause):
    result = compare(lines(*BODIES), urls=[other.url, *(url.format(dead=free_ports(1)[0]) for url in urls)])
    assert (result.exit_code, cause in result.stderr, other.bodies, KEY in result.output) == (
        1,
        True,
        [],
        False,
    )


def test_a_key_goes_to_its_own_server_and_is_never_printed(compare, other):
    other.key = KEY
    text = lines(BODIES[0], body("Hi.", (400, {"error": f"{KEY} is over its quota"})))
    assert "needs a key (HTTP 401); give its key in --key-b" in compare(text, "--key-a", KEY).stderr
    refused = compare(text, "--key-b", "sk-wrong")
    assert (refused.exit_code, "refused the key" in refused.stderr, "sk-" in refused.output) == (
        1,
        True,
        False,
    )
    taken = compare(text, env={"COMPARE_KEY_B": KEY + "\r\n"})
    assert (taken.exit_code, "[key] is over its quota" in taken.stdout, KEY in taken.output) == (
        0,
        True,
        False,
    )


def test_a_request_keeps_a_model_that_the_server_has_unless_one_is_named(compare, other):
    text = lines(*(BODIES[0] | {"model": name} for name in ("second", "gpt-4")))
    compare(text, "--concurrency=1")
    compare(text, "--model-b=third", "--greedy")
    asked = [(each["model"], each.get("temperature")) for each in other.bodies]
    assert asked == [("second", None), ("first", None), ("third", 0), ("third", 0)]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((200, 'data: {"choices": [{"delta": {"content": "It"}}]}\n\n'), "no finish_reason"),
        ((200, 'data: {"error": {"message": "Engine died"}}\n\ndata: [DONE]\n\n'), "Engine died"),
        ((200, ["Hi"]), "not a chat completion"),
        ((307, {}), "HTTP 307"),
    ],
)
def test_a_broken_reply_is_an_error_and_only_errors_are_a_failure(compare, answer, cause):
    result = compare(lines(body("Hi.", answer)))
    assert (result.exit_code, cause in result.stdout, "every request failed" in result.stderr) == (
        1,
        True,
        True,
    )


def test_a_terminal_gets_a_progress_bar_and_no_control_codes_from_a_reply(server, other, tmp_path):
    start = "The river is high. " * 20
    saved = {"custom_id": "[red]\x1b[2J", "body": body(start, says(start + "[/bold]\x1b]0;title\x07\nB: x"))}
    (file := tmp_path / "saved.jsonl").write_text(lines(saved))
    ours, theirs = pty.openpty()
    command = [WEIR, "compare", file, "--url", server.url, "--url", other.url]
    screen = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while data := terminal.read(4096):
                screen += data
    shown = (
        "Server B",
        "1/1",
        r"line 1 ([red]\x1b[2J)",
        r"high. [/bold]\x1b]0;title\x07\nB: x",
        "differ: 1 of 1",
    )
    assert [part for part in shown if part not in screen.decode()] == []


@pytest.mark.parametrize(
    ("answer", "leaked"),
    [
        ("Hm.</think>Yes.", True),
        ("Yes.<|im_end|>", True),
        ('[TOOL_CALLS]gauge[ARGS]{"river": "Wye"}', True),
        ('{"name": "gauge", "arguments": {}}', True),
        ('{"name": "Ann", "arguments": {}}', False),
        ("Write `<tool_call>` first.\n```\n<think>\n```", False),
        ("<p>a <| b</p> [1]", False),
    ],
)
def test_markup_counts_outside_code(answer, leaked):
    assert has_markup(answer, {"gauge": None}) == leaked
