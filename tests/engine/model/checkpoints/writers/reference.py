"""What a reference model does, saved beside its checkpoint."""

import json
from pathlib import Path

import torch

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROMPT, ANSWER = 8, 40


def record(model, name):
    """Two greedy answers, with the highest logit at each position."""
    generator, runs = torch.Generator().manual_seed(1), []
    for _ in range(2):
        tokens = torch.randint(3, model.config.vocab_size, (1, PROMPT), generator=generator)
        for _ in range(ANSWER):
            with torch.no_grad():
                top = model(tokens, use_cache=False).logits[0].max(dim=-1)
            tokens = torch.cat([tokens, top.indices[None, -1:]], dim=1)
        runs.append(
            {"tokens": tokens[0].tolist(), "logits": [round(each, 4) for each in top.values.tolist()]}
        )
    (FIXTURES / f"{name}.json").write_text(json.dumps(runs, separators=(",", ":")) + "\n")
