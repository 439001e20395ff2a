"""A step on the GPU through transformers' own modules, for the models that have no fused pass."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from weir_decoder.model.cuda.kernels.attention import attend
from weir_decoder.model.cuda.kernels.chunked_delta import load_rule
from weir_decoder.model.cuda.modules import Weights
from weir_decoder.model.cuda.step_inputs import Cache, StepInputs
from weir_decoder.model.flat_pass import layer_shapes, transformers_logits
from weir_decoder.model.recurrent import States, is_recurrent
from weir_decoder.model.vision.hooks import showing


class TransformersPass:
    """Runs transformers' own modules. It moves `model` to the GPU in place."""

    def __init__(self, model: PreTrainedModel, weights: Weights) -> None:
        weights.place_all()
        self._model = model
        if getattr(model.config.get_text_config(decoder=True), "linear_num_key_heads", 0):
            # transformers calls the same kernels for a delta rule, and would wait for their tuning.
            load_rule()
        self.shapes = layer_shapes(model)
        self.states = States(model) if is_recurrent(model.config) else None
        # Its recurrent layers take only sequences of equal length.
        self.rectangular = self.states is not None

    def __call__(self, step: StepInputs, cache: Cache) -> Tensor:
        slots = step.slots.long()

        def paged(layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            keys, values = cache[layer]
            keys.index_copy_(0, slots, k.to(keys.dtype))
            values.index_copy_(0, slots, v.to(keys.dtype))
            q = q.to(keys.dtype).contiguous()
            options["horizons"] = step.images and step.images.horizons_in(options["window"])
            return attend(q, keys, values, step.positions, step.tables, step.launches, **options)

        with (
            self.states.using(step.states) if self.states else nullcontext(),
            showing(self._model, step.images),
        ):
            past = self.states.past if self.states else None
            return transformers_logits(self._model, step.tokens, step.rotary, step.wanted, paged, past)
