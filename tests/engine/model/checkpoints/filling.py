import torch
from torch import nn

from weir_engine.loading.weight_forms import READERS, QuantizedWeight, is_transposed, read_weight


def filled(model):
    """`model` with the matrices that a runner would read, so that transformers' own forward runs it."""

    def dense(module, name, expert=None):
        weight = read_weight(module, name, expert)
        weight = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
        return (weight.T if is_transposed(module) else weight).to(getattr(module, name).dtype)

    for module in model.modules():
        for name in getattr(module, READERS, ()):
            empty = getattr(module, name)
            experts = range(len(empty)) if empty.ndim == 3 else ()
            weight = (
                torch.stack([dense(module, name, each) for each in experts])
                if experts
                else dense(module, name)
            )
            setattr(module, name, nn.Parameter(weight.contiguous(), requires_grad=False))
        vars(module).pop(READERS, None)
    return model
