"""A checkpoint's vision tower, inside transformers' whole model, whose language model is hollow.

A picture goes through the model's own forward, up to the call of the language model. That call's arguments
say all that a family does with images, so no family needs code here.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from weir_engine.loading.conversions import converted
from weir_engine.loading.stored import CheckpointError, Stored, UnsupportedError
from weir_engine.loading.unread import check_leaves
from weir_engine.patches.internals import empty_model
from weir_engine.vision.rows import Encoded

# The language model's arguments that `Encoded` stands for.
_APPLIED = {
    *("inputs_embeds", "attention_mask", "position_ids", "cache_position"),
    *("per_layer_inputs", "visual_pos_masks", "deepstack_visual_embeds"),
}


class _Reached(Exception):
    """Ends a forward at the language model, with the arguments of that call."""


class Tower:
    """It is not thread-safe."""

    def __init__(self, config: PreTrainedConfig, tensors: dict[str, Stored], device: torch.device) -> None:
        self._device, self._dtype = device, torch.bfloat16 if device.type == "cuda" else torch.float32
        self._token: int = config.image_token_id
        self._text = config.get_text_config(decoder=True)
        if self._token >= self._text.vocab_size:
            raise UnsupportedError("an image token that is outside the vocabulary")
        model: Any = empty_model(config, self._dtype, AutoModelForImageTextToText)
        rules, language = get_model_conversion_mapping(model), model.get_decoder()
        self._axes = _axes(language.rotary_emb) if hasattr(model.base_model, "get_rope_index") else None
        audio = [part for name, part in model.base_model.named_children() if "audio" in name]
        for part in (language, model.get_output_embeddings(), *audio):
            _hollow(part, self._dtype)
        language.forward = _stop
        wanted, (found, unread) = model.state_dict(), converted(model, tensors, rules)
        if missing := sorted(wanted.keys() - found.keys()):
            raise CheckpointError(f"its checkpoint lacks {len(missing)} of the weights, such as {missing[0]}")
        layers = {key.rpartition(".")[0] for key in wanted if key.endswith(".weight")}
        check_leaves({key: each for key, each in unread.items() if key.rpartition(".")[0] in layers})
        weights = {key: found[key].dense().to(device, empty.dtype) for key, empty in wanted.items()}
        model.load_state_dict(weights, assign=True)
        self._model = nn.Module.to(model, device).eval()
        if device.type == "cpu" and torch.backends.mkldnn.is_available():
            for module in model.modules():
                if type(module) is nn.Linear:
                    vars(module)["forward"] = partial(_linear, module)
        # On the default stream, the engine's steps would wait behind it.
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None

    @torch.inference_mode()
    def encode(self, inputs: Mapping[str, Any]) -> Encoded:
        """`inputs` is what the processor makes of one picture. The result is on the host."""
        with self._stream or nullcontext():
            try:
                self._model(**{name: self._placed(value) for name, value in inputs.items()}, use_cache=False)
            except _Reached as reached:
                return self._read(inputs, reached.args[0])
        raise UnsupportedError("a model that does not call its language model")

    def _placed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self._device, self._dtype if value.is_floating_point() else None)

    def _read(self, inputs: Mapping[str, Any], call: dict[str, Any]) -> Encoded:
        given = {name for name, value in call.items() if isinstance(value, Tensor | list | tuple | dict)}
        if unknown := given - _APPLIED - inputs.keys():
            raise UnsupportedError(f"a language model that takes images as {min(unknown)}")
        soft, embeddings = inputs["input_ids"][0] == self._token, call["inputs_embeds"][0].cpu()
        if embeddings[~soft].any():
            raise UnsupportedError("a tower that also embeds the tokens around an image")
        places = np.flatnonzero(soft)
        span = slice(places[0], places[-1] + 1)
        layers = [each.cpu() for each in call.get("deepstack_visual_embeds") or ()]
        grid = None
        if self._axes is not None:
            grid = call["position_ids"][-3:, 0, span].T.cpu().numpy() - span.start, self._axes
        return Encoded(
            token=self._token,
            # Gemma 4 looks up more input for each layer by a token's id.
            stand_in=self._text.pad_token_id if "per_layer_inputs" in given else self._token,
            places=places - span.start,
            features=torch.stack([embeddings[soft], *layers]),
            grid=grid,
            horizons=_horizons(call.get("attention_mask"), span, len(soft)),
        )


def _hollow(part: nn.Module, dtype: torch.dtype) -> None:
    """Leave it without weights. Its embeddings give zeros."""
    for module in part.modules():
        module._parameters.clear()
        module._buffers.clear()
        if isinstance(module, nn.Embedding):
            vars(module)["forward"] = partial(_zeros, module.embedding_dim, dtype)


def _zeros(width: int, dtype: torch.dtype, ids: Tensor) -> Tensor:
    return ids.new_zeros(*ids.shape, width, dtype=dtype)


def _linear(module: nn.Linear, x: Tensor) -> Any:
    """With oneDNN. torch's default for float32 is MKL, which is slower on AMD's processors."""
    return torch.ops.mkldnn._linear_pointwise(x, module.weight, module.bias, "none", [], "")


def _stop(**arguments: object) -> NoReturn:
    raise _Reached(arguments)


def _axes(rotary: nn.Module) -> NDArray[np.int64]:
    """The axis of each frequency: the one along which a step turns it."""
    _, sines = rotary(torch.zeros(1), torch.eye(3, dtype=torch.int64)[:, None])
    first, second = sines[0].abs().argmax(0).chunk(2)
    if not first.equal(second):
        raise UnsupportedError("multi-axis rotary positions on adjacent features")
    axes: NDArray[np.int64] = first.numpy()
    return axes


def _horizons(masks: Any, span: slice, length: int) -> NDArray[np.int64] | None:
    """From one mask, or one for each type of layer. A causal one may be absent, or only mark padding."""
    own = np.arange(length)
    horizons = np.stack([own, own])
    for index, kind in enumerate(("full_attention", "sliding_attention")):
        mask = masks.get(kind) if isinstance(masks, dict) else masks
        if mask is not None and mask.ndim == 4:
            seen = mask[0, 0] == 0 if mask.is_floating_point() else mask[0, 0]
            horizons[index] = (seen.cpu().numpy() * own).max(1)
    ahead = np.flatnonzero((horizons > own).any(0))
    if not len(ahead):
        return None
    if ahead[0] < span.start or horizons[:, ahead].max() >= span.stop:
        raise UnsupportedError("attention that looks ahead outside an image")
    inside: NDArray[np.int64] = horizons[:, span] - span.start
    return inside
