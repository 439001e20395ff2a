"""Whether a reasoning model answers after a tool's result, through the server and the OpenAI SDK."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import typer
from openai import OpenAI

from bench import servers

# A tool with its one argument, a question about that argument, and a result.
TASKS = (
    ("get_wind", "harbour", "How strong is the wind in {}?", "{} knots, from the west"),
    ("free_rooms", "hotel", "Are there free rooms at the {}?", '{{"free_rooms": {}}}'),
    ("delivery_time", "town", "How long does delivery to {} take?", "{} hours"),
    ("count_tickets", "team", "How many open tickets does the {} team have?", '{{"open": {}}}'),
)
VALUES = (
    ("Oban", "Brest", "Durban", "Busan", "Split"),
    ("Bell", "Fox", "Plough", "Star", "Lion"),
    ("Bremen", "Nantes", "Gdansk", "Bari", "Malmo"),
    ("design", "network", "payroll", "security", "data"),
)
MAX_TOKENS = 1024


def turn(client: OpenAI, model: str, task: tuple[str, ...], value: str, number: int) -> tuple[bool, ...]:
    """Whether the reply is empty, has a call, gives the result's number, and was made to go on."""
    name, key, question, result = task
    call = {"name": name, "arguments": json.dumps({key: value})}
    parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    messages: Any = [
        {"role": "user", "content": question.format(value)},
        {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "call_1", "content": result.format(number)},
    ]
    tools: Any = [{"type": "function", "function": {"name": name, "parameters": parameters}}]
    [choice] = client.chat.completions.create(
        model=model, messages=messages, tools=tools, max_tokens=MAX_TOKENS, seed=number
    ).choices
    content, calls = (choice.message.content or "").strip(), choice.message.tool_calls
    details = [each["detail"] for each in (choice.model_extra or {})["interventions"]]
    print(f"{number}: {details} {content[:100]!r}{' and a call' if calls else ''}", flush=True)
    return not (content or calls), bool(calls), str(number) in content, "no_answer" in details


def main(model: str = "HuggingFaceTB/SmolLM3-3B") -> None:
    """Exits with 1 if any reply has neither content nor a call."""
    cases = [(task, value) for task, values in zip(TASKS, VALUES, strict=True) for value in values]
    with servers.weir(model, {}) as server, ThreadPoolExecutor(len(cases)) as pool:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused", timeout=3600)
        jobs = [pool.submit(turn, client, model, *case, number) for number, case in enumerate(cases, 51)]
        results = [job.result() for job in jobs]
    empty, calls, right, closed = map(sum, zip(*results, strict=True))
    print(f"{len(results)} turns: {empty} empty, {calls} with a call, {right} with the result's number")
    print(f"Weir made {closed} go on, of which {sum(r[2] and r[3] for r in results)} gave the number")
    sys.exit(bool(empty))


if __name__ == "__main__":
    typer.run(main)
