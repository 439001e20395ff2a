"""Plain attention over a plain cache: what the paged kernels must agree with."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from weir_engine.patches.flat_pass import transformers_logits


def attention(q, k, v, *, scale, window=None, softcap=None, sinks=None):
    """One sequence, each (tokens, heads, dim); `q` holds its last rows."""
    group = q.shape[1] // k.shape[1]
    q = q.float().transpose(0, 1)
    k, v = (each.float().repeat_interleave(group, dim=1).transpose(0, 1) for each in (k, v))
    keys = torch.arange(k.shape[1], device=q.device)
    behind = keys[-q.shape[1] :, None] - keys
    seen = (behind >= 0) & (behind < (window or len(keys)))
    bias = torch.zeros(len(q), *seen.shape, device=q.device)
    if softcap:
        scores = q @ k.transpose(1, 2) * scale
        bias += softcap * torch.tanh(scores / softcap) - scores
    bias.masked_fill_(~seen, -torch.inf)
    if sinks is not None:
        k, v = (torch.cat([each, torch.zeros_like(each[:, :1])], dim=1) for each in (k, v))
        bias = torch.cat([bias, sinks.float()[:, None, None].expand(-1, q.shape[1], 1)], dim=2)
    return scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale).transpose(0, 1)


def flat_logits(model, prompts, chunks=(6, 1, 3, 1, 1000)):
    """Each prompt's logits, computed side by side in flat passes over chunks of these sizes."""
    cache, logits, done = {}, [[] for _ in prompts], 0
    for size in chunks:
        parts = {index: prompt[done : done + size] for index, prompt in enumerate(prompts) if prompt[done:]}
        if not parts:
            break
        sizes = [len(part) for part in parts.values()]

        def attend(layer, q, k, v, parts=parts, sizes=sizes, **options):
            outputs = []
            for index, *new in zip(parts, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
                cache.setdefault((layer, index), []).append(new[1:])
                keys, values = map(torch.cat, zip(*cache[layer, index], strict=True))
                outputs.append(attention(new[0], keys, values, **options))
            return torch.cat(outputs)

        tokens = torch.tensor([token for part in parts.values() for token in part])
        positions = torch.cat([done + torch.arange(size) for size in sizes])
        step = transformers_logits(model, tokens, positions, torch.arange(len(tokens)), attend)
        for index, rows in zip(parts, step.split(sizes), strict=True):
            logits[index].append(rows)
        done += size
    return [torch.cat(rows) for rows in logits]
