"""Runs transformers' own modules on a flat batch (sequences concatenated), with the caller's attention."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel
from transformers.masking_utils import causal_mask_function

from weir_engine.patches.stand_ins import stand_ins

IMPLEMENTATION = "weir"
AttentionInputs = tuple[Tensor, Tensor, Tensor]  # q, k and v


class UnservableError(Exception):
    """The model does something that a flat pass over a paged cache would get wrong."""


class LayerShape(NamedTuple):
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, q: Tensor, v: Tensor) -> "LayerShape":
        return cls(q.shape[1], v.shape[1], q.shape[2], v.shape[2])


class Attend(Protocol):
    def __call__(
        self,
        layer: int,
        q: Tensor,  # (rows, heads, key_dim); q, k and v need not be contiguous
        k: Tensor,  # (rows, kv_heads, key_dim)
        v: Tensor,  # (rows, kv_heads, value_dim)
        *,
        scale: float,
        window: int | None,  # a row sees this many keys, its own included
        softcap: float | None,
        sinks: Tensor | None,  # (heads,) one more logit in each softmax, with no value
    ) -> Tensor:
        """Write k and v to the cache, and return the attention output, (rows, heads, value_dim).

        `layer` is the index of this attention call within the pass.
        """
        ...


class RecurrentInputs(NamedTuple):
    """The recurrent states. Such layers need a rectangular batch: `sequences` of equal length."""

    cache: Cache
    sequences: int


@dataclass(slots=True)
class _Pass:
    attend: Attend
    sequences: int
    layer: int = 0


@dataclass(frozen=True, slots=True)
class _Mask:
    """Stands in for a mask tensor. Some models state their window nowhere else."""

    window: int | None
    owner: _Pass | None


def _mask(
    *,
    attention_mask: Tensor,
    mask_function: Callable[..., Any],
    local_size: int | None = None,
    **_: object,
) -> _Mask:
    owner = getattr(attention_mask, "weir_pass", None)
    # Without a window, Qwen2-MoE still builds a mask for one of size 0, which no layer uses.
    if mask_function is causal_mask_function or local_size == 0:
        return _Mask(None, owner)
    if local_size is not None:
        zero, query = torch.tensor(0), torch.tensor(local_size)
        keys = torch.tensor([0, 1, local_size, local_size + 1])
        if mask_function(zero, zero, query, keys).tolist() == [False, True, True, False]:
            return _Mask(local_size, owner)
    raise UnservableError("its attention is neither causal nor a causal sliding window")


def _attention(
    module: nn.Module,
    query: Tensor,  # (sequences, heads, rows of each, key_dim)
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    weir_pass: _Pass | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise UnservableError("it builds an attention mask or bias of its own, as ALiBi does")
    if extra := [name for name, other in others.items() if isinstance(other, Tensor)]:
        raise UnservableError(f"its attention takes an input that Weir does not apply: {extra[0]}")
    owner = weir_pass or attention_mask.owner
    if owner is None:
        raise UnservableError("its layers do not pass keyword arguments on to their attention")
    if len(query) != owner.sequences or query.shape[2] != key.shape[2]:
        raise UnservableError("its attention does not have one key for each token")
    q, k, v = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    scale = q.shape[2] ** -0.5 if scaling is None else scaling
    output = owner.attend(
        owner.layer, q, k, v, scale=scale, window=attention_mask.window, softcap=softcap, sinks=s_aux
    )
    owner.layer += 1
    return output.to(query.dtype).contiguous().unflatten(0, (len(query), -1)), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)


@functools.cache
def _keyword(forward: Callable[..., object], *names: str) -> str:
    """The first of `names` that `forward` has as a parameter, or an empty string."""
    return next(filter(inspect.signature(forward).parameters.__contains__, names), "")


@torch.inference_mode()
def transformers_logits(
    model: PreTrainedModel,
    tokens: Tensor,
    positions: Tensor,
    wanted: Tensor,
    attend: Attend,
    past: RecurrentInputs | None = None,
) -> Tensor:
    """Float32 logits, (wanted, vocab), for the flat rows `tokens` at `positions`."""
    forward, sequences = type(model).forward, past.sequences if past else 1
    ids, rows = tokens.long().view(sequences, -1), wanted.long()
    picked = {"logits_to_keep": rows} if sequences == 1 and _keyword(forward, "logits_to_keep") else {}
    # The cache parameter's name differs by model and by transformers release.
    cache = {_keyword(forward, "cache", "cache_params", "past_key_values"): past.cache} if past else {}
    # Given no mask, transformers searches the positions for packed sequences, which is a host sync.
    unpadded = torch.ones_like(ids, dtype=torch.bool)
    # Pass the context as a keyword, and also on the mask for models whose layers drop keywords.
    vars(unpadded)["weir_pass"] = this_pass = _Pass(attend, sequences)
    logits: Tensor = model(
        input_ids=ids,
        position_ids=positions.long().view_as(ids),
        attention_mask=unpadded,
        use_cache=past is not None,
        return_dict=True,
        weir_pass=this_pass,
        **picked,
        **cache,
    ).logits.flatten(0, 1)
    return (logits if picked else logits[rows]).float()


def trace(
    model: PreTrainedModel, tokens: list[int], positions: list[int], past: RecurrentInputs | None = None
) -> tuple[list[AttentionInputs], Tensor]:
    """The attention calls and the logits of a pass in which every row attends to itself alone."""
    calls: list[AttentionInputs] = []

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, **_: object) -> Tensor:
        calls.append((q, k, v))
        return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)

    with stand_ins(model):
        ids, places = (torch.tensor(values, device=model.device) for values in (tokens, positions))
        return calls, transformers_logits(
            model, ids, places, torch.arange(len(ids), device=model.device), attend, past
        )


def layer_shapes(model: PreTrainedModel) -> list[LayerShape]:
    """The shape of each attention call of a pass, in order."""
    calls, _ = trace(model, [0], [0])
    return [LayerShape.of(q, v) for q, _, v in calls]
