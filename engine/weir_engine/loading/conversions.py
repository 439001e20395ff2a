"""From a checkpoint's names and layout to those of the model, by transformers' own rules."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from weir_engine.loading.stored import CheckpointError, Stored, UnsupportedError, join_rows
from weir_engine.loading.weight_forms import Weight

# For each of a converter's source patterns, the tensors that match it, by their names in the checkpoint.
Sources = dict[str, dict[str, Stored]]


def converted(
    model: PreTrainedModel, tensors: dict[str, Stored], rules: list[Any]
) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The tensors by the names of the model's parameters and buffers, and the rest. Nothing is read."""
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    wanted, prefix = model.state_dict(), model.base_model_prefix
    result: dict[str, Stored] = {}
    unread: dict[str, Stored] = {}
    gathered: dict[str, Sources] = defaultdict(lambda: defaultdict(dict))
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            # A converter would give every expert's scale or bias one name.
            unread[key if pattern else name] = tensors[key]
        elif pattern is None:
            result[name] = tensors[key]
        else:
            gathered[name][pattern][key] = tensors[key]
    for name, sources in gathered.items():
        rule = by_pattern[next(iter(sources))]
        steps = [(type(step), getattr(step, "dim", None)) for step in rule.operations]
        if steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            result[name] = _experts(name, [sources[each] for each in rule.source_patterns], len(wanted[name]))
        else:
            result |= _by_rule(model, name, rule, sources)
    return result, unread


def _experts(name: str, parts: list[dict[str, Stored]], count: int) -> Stored:
    """Experts that the checkpoint has one by one. They are read that way, and never stacked."""
    if fewest := [len(part) for part in parts if len(part) != count]:
        raise CheckpointError(f"its checkpoint has {fewest[0]} of the {count} experts for a part of {name}")
    experts = list(zip(*(part.values() for part in parts), strict=True))
    if len({tuple(each.shape for each in expert) for expert in experts}) > 1:
        raise CheckpointError(f"the experts of {name} differ in shape")
    first = experts[0]

    def read(index: int | None) -> Weight:
        if index is None:
            return torch.stack([torch.cat([part.dense() for part in expert]) for expert in experts])
        return join_rows([part.read(None) for part in experts[index]])

    shape = (count, sum(part.shape[0] for part in first), *first[0].shape[1:])
    return Stored(shape, first[0].dtype, read, first[0].outputs_first)


def _by_rule(model: PreTrainedModel, name: str, rule: Any, sources: Sources) -> dict[str, Stored]:
    """Any other conversion is run by transformers, when one of its results is read."""
    if any(stored.dtype is None for each in sources.values() for stored in each.values()):
        raise UnsupportedError(f"a quantized {name}, which transformers rearranges while loading")
    # A rule may ask for a parameter's shape, when a runner has already packed and removed that parameter.
    shapes = _Shapes(model)

    def convert(read: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
        own = copy.deepcopy(rule)
        for pattern, each in sources.items():
            for key, stored in each.items():
                own.add_tensor(name, key, pattern, functools.partial(read, stored))
        results = own.convert(name, model=shapes, config=shapes.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    held: dict[str, Tensor] = {}

    def read(key: str, index: int | None) -> Tensor:
        # A stack of experts is converted once, and dropped when its last one is read.
        whole = held.pop(key) if key in held else convert(Stored.dense)[key]
        if index is not None and index + 1 < len(whole):
            held[key] = whole
        return whole if index is None else whole[index].clone()

    empty = convert(lambda stored: torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
    return {
        key: Stored(tuple(each.shape), each.dtype, functools.partial(read, key))
        for key, each in empty.items()
    }


class _Shapes:
    def __init__(self, model: PreTrainedModel) -> None:
        self.config = model.config
        self.get_parameter = dict(model.named_parameters(remove_duplicate=False)).__getitem__
