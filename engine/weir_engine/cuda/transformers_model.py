"""A step on the GPU through transformers' own modules, for the models that have no fused pass."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from weir_engine.cuda.kernels.attention import attend
from weir_engine.cuda.kernels.chunked_delta import load_rule
from weir_engine.cuda.modules import Weights
from weir_engine.cuda.step_inputs import Cache, StepInputs
from weir_engine.patches.transformers_pass import TransformersPass


class TransformersModel(TransformersPass):
    """Runs transformers' own modules. It moves `model` to the GPU in place."""

    def __init__(self, model: PreTrainedModel, weights: Weights) -> None:
        weights.place_all()
        if getattr(model.config.get_text_config(decoder=True), "linear_num_key_heads", 0):
            # transformers calls the same kernels for a delta rule, and would wait for their tuning.
            load_rule()
        super().__init__(model)

    def __call__(self, step: StepInputs, cache: Cache) -> Tensor:
        slots = step.slots.long()

        def paged(layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            keys, values = cache[layer]
            keys.index_copy_(0, slots, k.to(keys.dtype))
            values.index_copy_(0, slots, v.to(keys.dtype))
            q = q.to(keys.dtype).contiguous()
            options["horizons"] = step.images and step.images.horizons_in(options["window"])
            return attend(q, keys, values, step.positions, step.tables, step.launches, **options)

        return self._logits(step.tokens, step.rotary, step.wanted, step.states, step.images, paged)
