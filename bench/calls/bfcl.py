"""Five sets of the Berkeley Function Calling Leaderboard, read and judged by the package `bfcl-eval`."""

import hashlib
import json
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import Mock

from bench.calls.question import Call, Json, Question, Split

# The Makefile installs it here, without its dependencies.
PACKAGE = Path(__file__).parents[2] / "build" / "bfcl"
_SETS = "simple_python", "multiple", "parallel", "live_simple", "irrelevance"


def questions(split: Split, count: int) -> list[Question]:
    """The first of a half, in an order that the ids fix. So a smaller sample is part of a larger one."""
    if not PACKAGE.exists():
        raise SystemExit("BFCL is not installed; run: make bench-calls")
    sys.path.append(str(PACKAGE))
    # That module imports the SDK of every model on the leaderboard. The checker asks it only whether a
    # name's dots became underscores.
    models = {"": Mock(underscore_to_dot=True)}
    sys.modules["bfcl_eval.constants.model_config"] = Mock(MODEL_CONFIG_MAPPING=models)
    everything = [question for name in _SETS for question in _read_set(name)]
    everything.sort(key=lambda question: hashlib.sha256(question.id.encode()).digest())
    return everything[split == "test" :: 2][:count]


def _read_set(name: str) -> list[Question]:
    file, due = f"BFCL_v4_{name}.json", name != "irrelevance"
    answers = {row["id"]: row["ground_truth"] for row in _rows(f"possible_answer/{file}")} if due else {}
    return [
        Question(
            row["id"],
            "BFCL, a call is due" if due else "BFCL, none is due",
            row["question"][0],
            list(map(_function, row["function"])),
            partial(_passes, name, row["function"], answers[row["id"]]) if due else lambda calls: not calls,
        )
        for row in _rows(file)
    ]


def _rows(file: str) -> list[Json]:
    return list(map(json.loads, (PACKAGE / "bfcl_eval" / "data" / file).read_bytes().splitlines()))


def _function(given: Json) -> Json:
    """OpenAI's API allows no dot in a name, and wants JSON Schema's types where BFCL has Python's."""
    return given | {"name": given["name"].replace(".", "_"), "parameters": _schema(given["parameters"])}


def _schema(given: Json) -> Json:
    types = import_module("bfcl_eval.constants.type_mappings").GORILLA_TO_OPENAPI
    schema = given | {"type": types[given["type"]]}
    if "properties" in given:
        schema["properties"] = {key: _schema(each) for key, each in given["properties"].items()}
    if "items" in given:
        schema["items"] = _schema(given["items"])
    return schema


def _passes(name: str, functions: list[Json], answer: list[Any], calls: list[Call]) -> bool:
    checker = import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")
    written = [{tool: arguments} for tool, arguments in calls]
    return bool(checker.ast_checker(functions, written, answer, checker.Language.PYTHON, name, "")["valid"])
