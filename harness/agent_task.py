"""A task for a real model, which needs two tool calls."""

import json
from typing import Any

import typer
from openai import OpenAI

# By family.
REAL_MODELS = {"Granite": "ibm-granite/granite-4.0-350m", "others": "HuggingFaceTB/SmolLM3-3B"}
_TEMPERATURES = {"Ghent": "17", "Oslo": "4"}


def finishes_two_calls(url: str) -> bool:
    """Whether the model looks up two cities, in one turn or in two, and then reports both."""
    client = OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=1800)
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools: Any = [
        {
            "type": "function",
            "function": {
                "name": "get_temperature",
                "description": "The temperature in one city now.",
                "parameters": city,
            },
        }
    ]
    messages: Any = [
        {
            "role": "system",
            "content": "Call a tool when you need facts. With all results, tell the user the answer.",
        },
        {"role": "user", "content": "What is the temperature in Ghent, and what is it in Oslo?"},
    ]
    asked: list[str] = []
    for _ in range(3):
        with client.chat.completions.stream(
            model=client.models.list().data[0].id,
            messages=messages,
            tools=tools,
            temperature=0,
            max_tokens=700,
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        typer.echo(message.model_dump_json(exclude_none=True), err=True)
        if not message.tool_calls:
            return sorted(asked) == sorted(_TEMPERATURES) and all(
                each in (message.content or "") for each in _TEMPERATURES.values()
            )
        messages.append(message)
        for call in message.tool_calls:
            asked.append(json.loads(call.function.arguments).get("city"))
            result = json.dumps({"city": asked[-1], "celsius": _TEMPERATURES.get(asked[-1])})
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return False
