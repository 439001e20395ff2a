"""Shows a step's images to a language model that runs on transformers' modules."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from weir_engine.vision.rows import ImageRows


@contextmanager
def showing(model: Any, images: ImageRows | None) -> Iterator[None]:
    """Surrounds one pass. Looking ahead is left to the caller's attention."""
    with ExitStack() as undo:
        if images:
            body = model.get_decoder()
            hooks = [(model.get_input_embeddings(), partial(_replaced, images.rows, images.features[0]))]
            for index, features in enumerate(images.features[1:]):
                hooks.append((body.layers[index], partial(_added, images.rows, features)))
            if images.rotary is not None:
                hooks.append((body.rotary_emb, partial(_rotations, images.rotary)))
            for module, hook in hooks:
                undo.enter_context(module.register_forward_hook(hook))
        yield


def _replaced(rows: Tensor, features: Tensor, _: object, __: object, x: Tensor) -> Any:
    return x.flatten(0, 1).index_copy(0, rows, features.to(x.dtype)).view_as(x)


def _added(rows: Tensor, features: Tensor, _: object, __: object, x: Tensor) -> Any:
    return x.flatten(0, 1).index_add(0, rows, features.to(x.dtype)).view_as(x)


def _rotations(positions: Tensor, module: Any, _: object, own: tuple[Tensor, Tensor]) -> Any:
    angles = (positions * module.inv_freq.float()).repeat(1, 2).view_as(own[0])
    return tuple(
        (wave(angles) * module.attention_scaling).to(own[0].dtype) for wave in (torch.cos, torch.sin)
    )
