"""What a checkpoint's configuration says of its quantization, and whether Weir runs that."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from weir_engine.loading.stored import UnsupportedError

Fields = dict[str, Any]
# For each format of compressed-tensors, the kinds and widths of its weights.
_COMPRESSED = {
    "pack-quantized": {"int4", "int8"},
    "int-quantized": {"int8"},
    "float-quantized": {"float8"},
    "naive-quantized": {"int8", "float8"},
    "mxfp8-quantized": {"float8"},
    "nvfp4-pack-quantized": {"float4"},
    "mxfp4-pack-quantized": {"float4"},
}


@dataclass(frozen=True, slots=True)
class Scheme:
    """Only what the tensors' own names and shapes do not tell, since layers may differ."""

    method: str
    name: str
    # The numbers of inputs or outputs that may share a scale.
    sizes: tuple[int, ...] = ()
    # The tensors that must come with each matrix, though the format knows matrices without them.
    required: tuple[str, ...] = ()
    # The first GPTQ format stores each zero point less one.
    zero_shift: int = 0
    # The zero point is the middle code. Writers differ on what they store for it, under one label.
    symmetric: bool = False
    # A byte is divided by its scale.
    divides: bool = False
    # It asks that the inputs of its FP8 matrices be rounded to FP8 too.
    fp8_inputs: bool = False
    # By a pattern for their names, the modules that have a scheme of their own. The first match counts.
    overrides: tuple[tuple[re.Pattern[str], "Scheme"], ...] = ()

    def of_module(self, name: str) -> "Scheme":
        return next((own for pattern, own in self.overrides if pattern.match(name)), self)


def read_scheme(fields: Fields) -> Scheme:
    """From a `quantization_config`. Raises for a scheme that Weir does not run."""
    # Older releases of these two do not name themselves.
    implied = (
        "bitsandbytes" if "load_in_8bit" in fields else "modelopt" if "quant_algo" in fields else "unnamed"
    )
    method = str(fields.get("quant_method") or implied)
    if method.lower() not in _METHODS:
        raise UnsupportedError(f"checkpoints quantized with the method {method}")
    # GPTQModel undoes it with a transform of the activations, which no tensor shows.
    if fields.get("rotation"):
        raise UnsupportedError(f"weights that were quantized after a {fields['rotation']} rotation")
    read = _METHODS[method.lower()]
    # GPTQModel's and AutoRound's. A pattern after "-:" is for modules that are not quantized.
    dynamic = fields["dynamic"] if isinstance(fields.get("dynamic"), dict) else {}
    overrides = [
        (re.compile(pattern.removeprefix("+:")), read(fields | own))
        for pattern, own in dynamic.items()
        if not pattern.startswith("-:") and own.get("bits") not in (16, 32)
    ]
    return replace(read(fields), overrides=tuple(overrides))


def _compressed_tensors(fields: Fields) -> Scheme:
    if (sparse := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnsupportedError(f"compressed-tensors' {sparse} format")
    if fields.get("transform_config"):
        raise UnsupportedError("compressed-tensors' transforms")
    groups = [group for group in (fields.get("config_groups") or {}).values() if group.get("weights")]
    kinds, sizes, fp8_inputs = set(), [], True
    for group in groups:
        weights, layout = group["weights"], group.get("format") or fields.get("format")
        kinds.add(kind := f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}")
        if kind not in _COMPRESSED.get(str(layout), ()):
            raise UnsupportedError(f"{kind} weights in compressed-tensors' {layout} format")
        if kind == "float8":
            inputs = group.get("input_activations") or {}
            fp8_inputs &= (inputs.get("type"), inputs.get("num_bits", 8)) == ("float", 8)
        sizes += [weights.get("group_size") or -1, *(weights.get("block_structure") or ())]
    needs = {
        "weight_zero_point": all(group["weights"].get("symmetric") is False for group in groups),
        "weight_g_idx": all(group["weights"].get("actorder") in ("group", True) for group in groups),
    }
    required = tuple(name for name, needed in needs.items() if needed)
    name = " ".join(["compressed-tensors", *sorted(kinds)])
    return Scheme("compressed-tensors", name, tuple(sizes), required, fp8_inputs=fp8_inputs)


def _fp8(fields: Fields) -> Scheme:
    if (kind := fields.get("fmt") or "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise UnsupportedError(f"FP8 weights of the type {kind}")
    # GPTQModel's `weight_scale_inv` is an inverse. That of everyone else is not, despite its name.
    divides = fields.get("weight_scale_semantics") == "inverse"
    fp8_inputs = fields.get("activation_scheme", "dynamic") in ("dynamic", "static")
    sizes = tuple(fields.get("weight_block_size") or ())
    return Scheme("fp8", "FP8", sizes, divides=divides, fp8_inputs=fp8_inputs)


def _gptq(fields: Fields) -> Scheme:
    layout = str(fields.get("checkpoint_format") or fields.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or fields.get("is_marlin_format"):
        raise UnsupportedError(f"GPTQ in the {'marlin' if layout == 'gptq' else layout} format")
    if (bits := fields.get("bits")) not in (2, 4, 8):
        raise UnsupportedError(f"GPTQ at {bits} bits")
    if (word := fields.get("pack_dtype", "int32")) != "int32":
        raise UnsupportedError(f"GPTQ packed in {word}")
    required = ("g_idx",) if fields.get("desc_act") else ()
    sizes, shift = (fields.get("group_size", -1),), int(layout == "gptq")
    return Scheme("gptq", f"GPTQ int{bits}", sizes, required, shift, symmetric=fields.get("sym") is True)


def _awq(fields: Fields) -> Scheme:
    if (layout := str(fields.get("version") or fields.get("format") or "gemm").lower()) != "gemm":
        raise UnsupportedError(f"AWQ in the {layout} format")
    if (bits := fields.get("bits", 4)) != 4:
        raise UnsupportedError(f"AWQ at {bits} bits")
    return Scheme("awq", "AWQ int4", (fields.get("group_size", -1),))


def _modelopt(fields: Fields) -> Scheme:
    if (algorithm := fields.get("quant_algo")) not in ("NVFP4", "W4A16_NVFP4", "FP8"):
        raise UnsupportedError(f"ModelOpt's {algorithm} scheme")
    return Scheme("modelopt", f"ModelOpt {algorithm}", fp8_inputs=algorithm == "FP8")


_METHODS: dict[str, Callable[[Fields], Scheme]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Scheme("mxfp4", "MXFP4"),
}
