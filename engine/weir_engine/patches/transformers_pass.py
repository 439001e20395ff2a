"""A step through transformers' own modules, for the models that have no fused pass."""

from contextlib import nullcontext

from torch import Tensor
from transformers import PreTrainedModel

from weir_engine.patches.flat_pass import Attend, layer_shapes, transformers_logits
from weir_engine.patches.image_hooks import showing
from weir_engine.patches.recurrent import States, is_recurrent
from weir_engine.vision.rows import ImageRows


class TransformersPass:
    """A device's subclass puts the model's weights in place first, and brings the attention."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self.shapes = layer_shapes(model)
        self.states = States(model) if is_recurrent(model.config) else None
        # Its recurrent layers take only sequences of equal length.
        self.rectangular = self.states is not None

    def _logits(
        self, tokens: Tensor, positions: Tensor, wanted: Tensor, states: Tensor, images: ImageRows | None,
        attend: Attend,
    ) -> Tensor:  # fmt: skip
        """The inputs are those of a `Batch`, on the device."""
        with (
            self.states.using(states) if self.states else nullcontext() as past,
            showing(self._model, images),
        ):
            return transformers_logits(self._model, tokens, positions, wanted, attend, past)
