"""Requests that Weir and vLLM both take, and vLLM's own metrics."""

import re

import httpx
import openai

from harness import REAL_MODEL

KEY = "engine-key-7f3a"


def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, timeout=300)


def chat(server, question, stream=False, **fields):
    """Greedy unless `fields` say otherwise. `question` is a user's text, or messages."""
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
    body = {"temperature": 0, "max_tokens": 24, "return_token_ids": True} | fields
    return client(server).chat.completions.create(
        model=REAL_MODEL, messages=messages, stream=stream, extra_body=body
    )


def done(choice, name):
    """The details of the interventions with this name."""
    return [each["detail"] for each in choice.interventions if each["name"] == name]


def engine_metric(engine, name):
    text = httpx.get(f"{engine.url}/metrics", timeout=30).text
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))
