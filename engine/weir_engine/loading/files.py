"""The tensors in a checkpoint's safetensors or PyTorch files."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from weir_engine.files.checkpoint import find_file
from weir_engine.loading.stored import CheckpointError, Stored

_NAMES = [
    f"{name}{end}" for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")
]


def stored_tensors(model: str, revision: str) -> dict[str, Stored]:
    """Downloads the files if need be, and reads their headers."""
    tensors: dict[str, Stored] = {}
    for path in _paths(model, revision):
        try:
            tensors |= _safetensors(path) if path.endswith(".safetensors") else _pickled(path)
        except Exception as error:  # Unpickling can raise anything.
            damage = f"{Path(path).name} is truncated or damaged ({error})"
            raise CheckpointError(f"its weights cannot be loaded: {damage}") from error
    return tensors


def _paths(model: str, revision: str) -> list[str]:
    def find(*names: str) -> str:
        if path := find_file(model, *names, revision=revision):
            return path
        raise CheckpointError(f"its weights cannot be loaded: it has no {names[0]}")

    first = find(*_NAMES)
    if not first.endswith(".json"):
        return [first]
    return [find(name) for name in sorted(set(json.loads(Path(first).read_bytes())["weight_map"].values()))]


def _safetensors(path: str) -> dict[str, Stored]:
    # Not mapped, since the pages of a mapping count as the process's memory for as long as it is open.
    file: Any = safe_open(path, "pt", backend="pread")

    def read(name: str, index: int | None) -> Tensor:
        if index is None:
            whole: Tensor = file.get_tensor(name)
            return whole
        # With `pread`, a slice would read the whole tensor.
        with safe_open(path, "pt") as mapped:
            part: Tensor = mapped.get_slice(name)[index]
            return part.clone()

    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {
        name: Stored(tuple(each.get_shape()), str_to_torch_dtype[each.get_dtype()], partial(read, name))
        for name, each in slices.items()
    }


def _pickled(path: str) -> dict[str, Stored]:
    def read(tensor: Tensor, index: int | None) -> Tensor:
        return (tensor if index is None else tensor[index]).clone()

    tensors = load_state_dict(path, weights_only=True)
    return {
        name: Stored(tuple(each.shape), each.dtype, partial(read, each)) for name, each in tensors.items()
    }
