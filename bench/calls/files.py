"""Requests to write a file, whose content is hard to put in JSON. A model wrote and labelled them."""

import re
import tomllib
from functools import partial
from pathlib import Path

from bench.calls.question import Call, Json, Question, Split

_WORDS = "harbour", "invoice", "garden", "planet", "ticket", "recipe", "winter"
_DICTATIONS = (
    "Write this to {path}, exactly:\n\n{content}",
    "Create the file {path} with the following content.\n```\n{content}\n```",
    "Save the text below as {path}. Change nothing.\n\n{content}",
)
# A tool's name, and its keys for the path and for the content.
_TOOLS = (
    ("write_file", "path", "content"),
    ("create_file", "file_path", "text"),
    ("save", "filename", "contents"),
    ("write_to_file", "path", "file_text"),
)
# What an escape such as `\b` becomes where its backslash was not doubled.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f]")


def questions(split: Split, count: int) -> list[Question]:
    """Each of the split's files with each tool. The splits have no file in common."""
    files = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))[split]
    return [
        _question(f"file_{split}_{number}_{tool[0]}", file, tool, number + turn)
        for turn, tool in enumerate(_TOOLS)
        for number, file in enumerate(files)
    ][:count]


def _question(question_id: str, template: Json, tool: tuple[str, str, str], variant: int) -> Question:
    def filled(text: str) -> str:
        return text.replace("WORD", _WORDS[variant % len(_WORDS)])

    path, content = filled(template["path"]), filled(template.get("content", ""))
    if content:
        ask = _DICTATIONS[variant % len(_DICTATIONS)].format(path=path, content=content)
        wanted = [rf"\A\s*{re.escape(content)}\s*\Z"]
    else:
        ask, wanted = f"Write {path} {filled(template['ask'])}", list(map(filled, template["matches"]))
    name, path_key, content_key = tool
    properties = {
        path_key: {"type": "string", "description": "Where to write."},
        content_key: {"type": "string", "description": "The whole text of the file."},
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "Write a text file.", "parameters": parameters}
    messages = [{"role": "user", "content": ask}]
    return Question(question_id, "files", messages, [function], partial(_writes, tool, path, wanted))


def _writes(tool: tuple[str, str, str], path: str, wanted: list[str], calls: list[Call]) -> bool:
    name, path_key, content_key = tool
    if [(called, set(arguments)) for called, arguments in calls] != [(name, {path_key, content_key})]:
        return False
    where, content = calls[0][1][path_key], calls[0][1][content_key]
    return (
        where in (path, f"./{path}")
        and isinstance(content, str)
        and not _CONTROL.search(content)
        and all(re.search(pattern, content) for pattern in wanted)
    )
