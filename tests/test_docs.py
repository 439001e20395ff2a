"""The README's examples run, and the docs agree with the code. Running this rewrites the settings page."""

import re
import subprocess
import typing
from pathlib import Path

import msgspec
import pytest

from weir_protocol.settings import GROUPS

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
SETTINGS = ROOT / "docs" / "settings.md"


def settings_page():
    lines = [
        "# Settings",
        "",
        "Give one as `--set name=value`, as the variable `WEIR_NAME`, or as a parameter in `config.pbtxt`;",
        "[Deployment](deployment.md#settings) says which wins.",
    ]
    for group, kind in GROUPS.items():
        lines += ["", f"## {group.title()}", "", "| name | default | meaning |", "| --- | --- | --- |"]
        for field in msgspec.structs.fields(kind):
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


@pytest.mark.parametrize("module", ["openai", "tritonclient"])
def test_the_readmes_python_examples_print_an_answer(real_server, capsys, module):
    [example] = [code for code in re.findall(r"```python\n(.*?)```", README, re.DOTALL) if module in code]
    exec(pointed_at(real_server, example), {})
    assert capsys.readouterr().out.strip()


def test_the_offline_example_runs_with_no_server(capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out == "Easy. Yes.\n"


def test_every_link_leads_somewhere():
    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


if __name__ == "__main__":
    SETTINGS.write_text(settings_page())
