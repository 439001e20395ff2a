"""Whether a small model, sampling freely, can be held to its schemas."""

import json
import os
import sys
from typing import Any

from jsonschema import Draft202012Validator  # type: ignore[import-untyped]

from weir_decoder.decoder import Decoder
from weir_offline import pipeline
from weir_protocol.deltas import Delta
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings import from_environment, read_settings

Schema = dict[str, Any]
# A tool's name, what the user asks for, and the schema.
Task = tuple[str, str, Schema]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS, LEAST_FINISHED = 200, 180
CALL_TOKENS, ANSWER_TOKENS = 512, 64


def record(**properties: Schema) -> Schema:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def several(items: Schema, least: int) -> Schema:
    return {"type": "array", "items": items, "minItems": least}


TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
PLACE = {"$ref": "#/$defs/place"}
TASKS: list[Task] = [
    ("get_weather", "Get the weather in Oslo.", record(city=TEXT, unit={"enum": ["celsius", "kelvin"]})),
    (
        "add_contact",
        "Add Ada, 36, of Mill Lane, Leeds.",
        record(name=TEXT, age=WHOLE, home=record(street=TEXT, town=TEXT)),
    ),
    ("tag_photo", "Tag a photo of a beach at dusk.", record(tags=several(TEXT, 3))),
    ("order", "Order two teas and a scone.", record(items=several(record(name=TEXT, count=WHOLE), 2))),
    (
        "plan_trip",
        "Plan a trip from Lyon to Turin.",
        record(start=PLACE, end=PLACE)
        | {"$defs": {"place": record(city=TEXT, country=TEXT | {"pattern": "^[A-Z]{2}$"})}},
    ),
    (
        "find_user",
        "Find user 42.",
        record(user={"anyOf": [WHOLE, record(name=TEXT)]}, note={"anyOf": [TEXT, NULL]}),
    ),
    (
        "book_room",
        "Book a room for four on 3 May 2031.",
        record(day=TEXT | {"format": "date"}, people=WHOLE | {"minimum": 1, "maximum": 12}),
    ),
    (
        "rate_film",
        "Rate a film that you liked.",
        record(
            score={"type": "number", "minimum": 0, "maximum": 10},
            again={"type": "boolean"},
            review=TEXT | {"minLength": 20, "maxLength": 200},
        ),
    ),
    (
        "save_steps",
        "Save the steps for making tea.",
        record(steps=several({"$ref": "#/$defs/step"}, 2))
        | {"$defs": {"step": record(action={"enum": ["boil", "steep", "pour"]}, note=TEXT)}},
    ),
    (
        "draw_shapes",
        "Draw a circle and a square.",
        record(shapes=several({"anyOf": [record(radius=WHOLE), record(width=WHOLE, height=WHOLE)]}, 2)),
    ),
]
# Reported separately, since no grammar can make a model stop nesting.
ENDLESS = (
    "save_steps",
    "Save the steps for making tea.",
    record(step=TEXT, then={"anyOf": [{"$ref": "#"}, NULL]}),
)


def request(question: str, seed: int, **options: object) -> Request:
    sampling = {"temperature": 1, "top_p": 1, "top_k": -1, "seed": seed}
    return Request(messages=[{"role": "user", "content": question}], options=read_options(sampling | options))


def generate(decoder: Decoder, requests: list[Request]) -> list[Delta]:
    return [choice.reply for choice in pipeline.generate(decoder, requests)]


def fits(text: str, schema: Schema) -> bool:
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    try:
        valid = bool(validator.is_valid(json.loads(text)))
    except ValueError:
        valid = False
    if not valid:
        print(f"  does not fit: {text!r}")
    return valid


def forced_calls(decoder: Decoder, label: str, tasks: list[Task]) -> list[bool]:
    """Whether each reply that finished fits. Half of the requests name the tool, and half say `required`."""
    requests = []
    for run, (name, question, schema) in enumerate(tasks):
        tool = {"function": {"name": name, "parameters": schema, "strict": True}}
        choice = "required" if run // len(TASKS) % 2 else {"function": {"name": name}}
        requests.append(request(question, run, tools=[tool], tool_choice=choice, max_tokens=CALL_TOKENS))
    verdicts = [
        all(call.name == name and fits(call.arguments, schema) for call in reply.calls)
        for (name, _, schema), reply in zip(tasks, generate(decoder, requests), strict=True)
        if reply.finish_reason == "tool_calls"
    ]
    print(f"{label}: {len(verdicts)} of {len(tasks)} finished, and {sum(verdicts)} of those fit", flush=True)
    return verdicts


def cut_answers(decoder: Decoder, tasks: list[Task]) -> bool:
    requests = [
        request(
            f"{question} Answer in JSON.",
            run,
            response_format={"type": "json_schema", "json_schema": {"schema": schema}},
            max_tokens=1 + run * ANSWER_TOKENS // RUNS,
        )
        for run, (_, question, schema) in enumerate(tasks)
    ]
    replies = generate(decoder, requests)
    fitting = sum(fits(reply.content, task[2]) for task, reply in zip(tasks, replies, strict=True))
    cut = sum(reply.finish_reason == "length" for reply in replies)
    print(f"json_schema answers: {fitting} of {RUNS} fit; {cut} reached max_tokens")
    return fitting == RUNS


def main() -> None:
    decoder = Decoder(read_settings({"model": MODEL, "kv_cache_gb": 2, **from_environment(os.environ)}))
    tasks = TASKS * (RUNS // len(TASKS))
    calls = forced_calls(decoder, "forced calls", tasks)
    nested = forced_calls(decoder, "forced calls, recursive schema", [ENDLESS] * 20)
    answers_fit = cut_answers(decoder, tasks)
    sys.exit(0 if len(calls) >= LEAST_FINISHED and all(calls + nested) and answers_fit else 1)


if __name__ == "__main__":
    main()
