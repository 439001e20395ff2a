"""A model with recurrent layers, through Triton and the OpenAI SDK."""

import openai
import pytest
import torch
from transformers import AutoTokenizer

from harness import REAL_MODEL
from harness.servers import SMALL, start_server, wait_for
from tests.engine.steps.support import random_model
from tests.hybrids import HYBRIDS


def test_a_conversation_gets_the_models_own_tokens_and_resumes_from_its_last_turn(tmp_path):
    model, reference = random_model("qwen3_5_text", torch.float32, **HYBRIDS["qwen3_5_text"])
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "Tell me about the weirs of the Thames, one by one. " * 6}]
    with start_server("--model", tmp_path, *SMALL) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        cached = []
        for _ in range(2):
            reply = client.chat.completions.create(
                model=server.model, messages=messages, max_tokens=12, temperature=0, n=2
            )
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            ids = reference.generate(**prompt, max_new_tokens=12, do_sample=False)[0, -12:]
            expected = tokenizer.decode(ids).strip()
            assert [choice.message.content.strip() for choice in reply.choices] == [expected] * 2
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
            messages += [{"role": "assistant", "content": expected}, {"role": "user", "content": "Go on."}]
        assert cached == [0, pytest.approx(96, abs=16)]
        assert server.metric("weir_states_total") > 0
        wait_for(lambda: server.metric("weir_states_used") == 0)
