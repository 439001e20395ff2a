"""The server's CPU for a request with new tools that ends in a call, over that of the same tokens as text.

`make bench-call-cost`. A reply is either replayed, which asks the rules for no mask, or sampled as a real
model's is, from a model with the output planted in it. That model has no fused pass, so it costs more than
the other: its row's difference is the figure to read, and its ratio is on the low side.
"""

import itertools
import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from bench import servers
from bench.pairs import interleave, ratio, row, spread
from bench.pipeline import cpu_by_part
from bench.servers import Endpoint
from harness.models import ONE_LAYER, save_tiny_model
from harness.servers import WEIR

_MODEL = "ibm-granite/granite-4.0-350m"
_QUESTION = [{"role": "user", "content": "Find two evening tickets for The Long River in San Jose, in IMAX."}]
_ARGUMENTS = {
    "movie": "The Long River",
    "city": "San Jose, CA",
    "seats": 2,
    "formats": ["IMAX"],
    "late": True,
}
_CALL = "\n" + json.dumps({"name": "find_tickets", "arguments": _ARGUMENTS}) + "\n"
_MARKERS = "<tool_call>", "</tool_call>"
_WAYS = "replayed", "sampled"
_AT_ONCE = 64
# Prompts are rendered and tokenized whole, and then cut to this many tokens, so that prefill costs nothing.
_KEPT = 8


def _tools(number: int, strict: bool) -> list[dict[str, Any]]:
    """Two, as BFCL's questions have one to four. No two numbers give the same schema."""
    properties = {
        "movie": {"type": "string", "description": "The title of the movie."},
        "city": {"type": "string", "description": "The city and its state, such as 'Austin, TX'."},
        "seats": {"type": "integer", "description": "How many people are going."},
        "formats": {"type": "array", "items": {"type": "string", "enum": ["2D", "3D", "IMAX"]}},
        "late": {"type": "boolean", "description": "Whether to list only evening shows.", "default": False},
    }
    return [
        {
            "type": "function",
            "function": {
                "name": f"{verb}_tickets",
                "description": f"Use this to {verb} tickets for a movie at the theaters of a city.",
                "parameters": {
                    "type": "object",
                    "properties": dict(list(properties.items())[:size])
                    | {f"{verb}_{number}": {"type": "number"}},
                    "required": ["movie", "city"],
                },
                **({"strict": True} if strict else {}),
            },
        }
        for verb, size in (("find", 5), ("return", 2))
    ]


def _planted(config: dict[str, Any], tokens: list[int]) -> GPT2LMHeadModel:
    """Its next token depends on the position alone, so a prompt's length chooses what it writes."""
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 1, "n_inner": 16, "tie_word_embeddings": False}
    model = GPT2LMHeadModel(GPT2Config.from_dict(config | sizes))
    # A code is nearest to itself, since all have the mean and the length that the last norm gives.
    random = torch.randn(config["vocab_size"], 16, generator=torch.Generator().manual_seed(0))
    codes = torch.nn.functional.layer_norm(random, [16])
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        model.transformer.ln_f.weight.fill_(1)
        model.transformer.wpe.weight[_KEPT - 1 :][: len(tokens)] = codes[tokens]
        model.lm_head.weight.copy_(codes)
    return model


class Models:
    """One for each way of replying, saved in a folder of that name."""

    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._whole = tokenizer = AutoTokenizer.from_pretrained(_MODEL)
        self._control = re.compile("|".join(map(re.escape, tokenizer.get_added_vocab())))
        if vocabulary:
            tokenizer = tokenizer.train_new_from_iterator([self.as_text(_tools(0, False)), _CALL], vocabulary)
            tokenizer.add_tokens(list(_MARKERS))
        self.outputs = {"text": _CALL.join("AZ"), "call": _CALL.join(_MARKERS)}
        text, call = ([*tokenizer.encode(each), tokenizer.eos_token_id] for each in self.outputs.values())
        if len(text) != len(call):
            raise ValueError("the text and the call differ in length")
        self.tokens = len(text)
        self.prompt_lengths = {"text": _KEPT, "call": _KEPT + len(text)}
        common = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
        save_tiny_model(folder / "replayed", tokenizer, **ONE_LAYER, bos_token_id=None)
        _planted(common, text + call).save_pretrained(folder / "sampled")
        tokenizer.save_pretrained(folder / "sampled")

    def as_text(self, tools: list[dict[str, Any]]) -> str:
        """The prompt with these tools, as a user could type it."""
        prompt = self._whole.apply_chat_template(_QUESTION, tools=list(tools), tokenize=False)
        return self._control.sub(" ", str(prompt))

    def body(self, kind: str, tools: list[dict[str, Any]], replayed: bool) -> dict[str, object]:
        body: dict[str, object] = {"temperature": 0, "truncate_prompt_tokens": self.prompt_lengths[kind]}
        if replayed:
            body |= {"replay": {"text": self.outputs[kind]}, "truncate_prompt_tokens": _KEPT}
        if kind == "call":
            return body | {"messages": _QUESTION, "tools": tools}
        return body | {"messages": [{"role": "user", "content": self.as_text(tools)}]}


def _cost(
    server: Endpoint,
    model: Models,
    kind: str,
    replayed: bool,
    new_tools: Iterator[list[dict[str, Any]]],
    waves: int,
    _round: int,
) -> Counter[str]:
    """Each part's microseconds for a request."""
    batches = [[model.body(kind, next(new_tools), replayed) for _ in range(_AT_ONCE)] for _ in range(waves)]
    wanted = ("", json.dumps(_ARGUMENTS)) if kind == "call" else (model.outputs[kind], "")
    before = cpu_by_part(server)
    replies = [reply for batch in batches for reply in server.send(batch).streams]
    used = cpu_by_part(server) - before
    for reply in replies:
        if (reply.text, reply.arguments, reply.tokens) != (*wanted, model.tokens):
            raise RuntimeError(f"the reply is not the planted one: {reply}")
    return Counter({part: round(time / len(replies)) for part, time in used.items()})


def main(
    checkout: Annotated[
        list[Path] | None, typer.Option(exists=True, help="Measure this one too. It needs its own .venv.")
    ] = None,
    rounds: int = 9,
    waves: Annotated[int, typer.Option(min=1, help=f"Of {_AT_ONCE} requests, in a round.")] = 8,
    strict: bool = False,
    vocabulary: Annotated[
        int, typer.Option(help="0 keeps Granite's, whose masks and logits cost more.")
    ] = 1024,
) -> None:
    programs = {"this one": WEIR} | {str(each): each / ".venv/bin/weir" for each in checkout or ()}
    new_tools = (_tools(number, strict) for number in itertools.count(100_000))
    with ExitStack() as stack:
        model = Models(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())), vocabulary)
        settings = {"draft_tokens": 0, "threads": 1, "allow_replay": True, "kv_cache_gb": 0.25}
        jobs = {}
        for name, way in itertools.product(programs, _WAYS):
            server = stack.enter_context(servers.weir(str(folder / way), settings, programs[name]))
            for kind in model.outputs:
                job = partial(_cost, server, model, kind, way == "replayed", new_tools)
                job(1, 0)
                jobs[f"{name} {way} {kind}"] = partial(job, waves)
        costs = interleave(jobs, rounds)
    print(f"The server's CPU for a request whose reply has {model.tokens} tokens, in µs:\n")
    row("checkout", "reply", "text", "call", "call over text", "the call's extra, by part")
    row(*["---"] * 6)
    for name, way in itertools.product(programs, _WAYS):
        text, call = costs[f"{name} {way} text"], costs[f"{name} {way} call"]
        totals = [[each.total() for each in of] for of in (text, call)]
        extra = sum(call, Counter[str]()) - sum(text, Counter[str]())
        parts = ", ".join(f"{part} {time / rounds:,.0f}" for part, time in extra.most_common())
        row(name, way, *(spread(each, 0) for each in totals), ratio(totals[1], totals[0]), parts)


if __name__ == "__main__":
    typer.run(main)
