"""The examples run, and the docs agree with the code. Running this rewrites the settings' tables."""

import json
import re
import subprocess
import typing
from pathlib import Path

import msgspec
import pytest

from weir.shim.keys import KeyRing
from weir_protocol.settings import EAGER, GROUPS

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
SETTINGS = ROOT / "docs" / "settings.md"
FIRST_HEADING = "The ones to start with"
FIRST = [
    *("model", "served_model_name", "device", "quantize", "max_model_len", "kv_cache_gb", "max_sequences"),
    *("engine_url", "api_key", "keys", "guards", "dump"),
]


def settings_page():
    """The page's own introduction, and then each setting in one table."""
    fields = {field.name: field for kind in GROUPS.values() for field in msgspec.structs.fields(kind)}
    eager = list(filter(EAGER.fullmatch, fields))
    sections = {FIRST_HEADING: FIRST}
    for group, kind in GROUPS.items():
        sections[group.title()] = [name for name in kind.__struct_fields__ if name not in FIRST + eager]
    sections["Only at `eager`"] = eager
    lines = [SETTINGS.read_text().partition(f"\n\n## {FIRST_HEADING}")[0]]
    for heading, names in sections.items():
        lines += ["", f"## {heading}", "", "| name | default | meaning |", "| --- | --- | --- |"]
        for field in map(fields.__getitem__, names):
            default = msgspec.json.encode(field.default).decode().strip('"').removeprefix("null")
            meaning = typing.get_args(field.type)[-1].description
            lines.append(f"| `{field.name}` | {default and f'`{default}`'} | {meaning} |")
    return "\n".join(lines) + "\n"


def test_the_settings_page_is_current():
    assert SETTINGS.read_text() == settings_page()


def pointed_at(server, example):
    example = example.replace("http://127.0.0.1:9000", server.url).replace("127.0.0.1:8001", server.grpc)
    return re.sub(r"(max_tokens\W+)\d+", r"\g<1>24", example)


def test_the_readmes_curl_example_streams_to_its_end(real_server):
    [example] = re.findall(r"```sh\n(curl.*?)```", README, re.DOTALL)
    reply = subprocess.check_output(["sh", "-c", pointed_at(real_server, example)], text=True)
    assert '"content":' in reply
    assert reply.split()[-1] == "[DONE]"


@pytest.mark.parametrize("start", ["from openai", "import tritonclient", "from anthropic", "from weir"])
def test_each_clients_example_prints_an_answer(real_server, capsys, start):
    pages = README + (ROOT / "docs" / "api.md").read_text() + (ROOT / "docs" / "sdk.md").read_text()
    [example] = [code for code in re.findall(r"```python\n(.*?)```", pages, re.DOTALL) if start in code]
    exec(pointed_at(real_server, example), {})
    assert capsys.readouterr().out.strip()


def test_the_example_of_a_strict_tool_gets_a_call_that_fits(real_server):
    [example] = re.findall(r"```sh\n(curl.*?)```", (ROOT / "docs" / "calls.md").read_text(), re.DOTALL)
    command = example.replace("http://127.0.0.1:9000", real_server.url)
    command = command.replace('"max_tokens"', '"temperature": 0, "max_tokens"')
    [choice] = json.loads(subprocess.check_output(["sh", "-c", command]))["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"gate": 3}


def test_the_example_of_a_file_of_keys_is_read(tmp_path):
    [example] = re.findall(r"```json\n(.*?)```", (ROOT / "docs" / "sharing.md").read_text(), re.DOTALL)
    (file := tmp_path / "keys.json").write_text(example)
    _, key = KeyRing(file=str(file)).check({"x-api-key": "sk-5b1e90cd"})
    assert (key.name, key.weight, key.max_requests, key.tokens_per_minute) == ("search", 2, 16, 200_000)


def test_the_offline_example_runs_with_no_server(capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out == "Easy. Yes.\n"


def test_every_link_leads_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_source_file_that_a_page_names_exists():
    folders = (
        "bench",
        "cli",
        "client",
        "common",
        "engine",
        "fuzz",
        "harness",
        "loadtest",
        "model_repository",
    )
    files = [str(file) for folder in (*folders, "tests") for file in (ROOT / folder).rglob("*.py")]
    pages = (ROOT / "docs" / f"{name}.md" for name in ("architecture", "engine", "contributing"))
    named = {name for page in pages for name in re.findall(r"`([\w/]+\.py)`", page.read_text())}
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


if __name__ == "__main__":
    SETTINGS.write_text(settings_page())
