"""Real models, as an agent uses them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import REAL_MIXTURE
from harness.agent_task import REAL_MODELS, finishes_two_calls
from harness.servers import start_server

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Today's weather in a city.", "parameters": CITY}


@pytest.mark.large
@pytest.mark.timeout(1800)
def test_smollm3_thinks_calls_a_tool_and_answers_from_its_result():
    with start_server() as server:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")

        def turn(messages):
            with client.chat.completions.stream(
                model=server.model,
                messages=messages,
                tools=[{"type": "function", "function": WEATHER}],
                temperature=0,
                max_tokens=500,
            ) as stream:
                choice = stream.get_final_completion().choices[0]
            print(choice.message.model_dump_json(exclude_none=True, indent=2))
            return choice

        # Without such a line this model may call again.
        system = "Call a tool when you need facts. Once you have its result, tell the user the answer."
        messages = [
            {"role": "system", "content": system},
            {"role": "user", "content": "How warm is it in Ghent?"},
        ]
        first = turn(messages)
        [call] = first.message.tool_calls
        assert first.message.reasoning_content
        assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Ghent"}

        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "rain"}'}
        second = turn([*messages, first.message, result])
        assert second.finish_reason == "stop"
        assert "17" in second.message.content
        assert "<" not in second.message.content


@pytest.mark.large
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("model", REAL_MODELS.values())
def test_a_task_that_needs_two_calls_is_finished(model):
    with start_server("--model", model) as server:
        assert finishes_two_calls(server.url)


@pytest.mark.large
def test_a_real_mixture_of_experts_gives_the_greedy_tokens_of_transformers():
    texts = ["Explain what a weir is.", "Write a Python function that reverses a list.", "Was ist 17 mal 23?"]
    tokenizer = AutoTokenizer.from_pretrained(REAL_MIXTURE)
    with start_server("--model", REAL_MIXTURE) as server, ThreadPoolExecutor() as pool:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        prompts = [tokenizer.encode(f"Question: {text}\nAnswer:") for text in texts]

        def complete(prompt):
            reply = client.completions.create(model=server.model, prompt=prompt, temperature=0, max_tokens=32)
            return reply.choices[0].text

        got = list(pool.map(complete, prompts))
    reference = AutoModelForCausalLM.from_pretrained(REAL_MIXTURE, dtype=torch.float32)
    for prompt, text in zip(prompts, got, strict=True):
        [expected] = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)
        assert text == tokenizer.decode(expected[len(prompt) :], skip_special_tokens=True)
