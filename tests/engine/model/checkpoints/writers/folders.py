"""Writes the quantized safetensors fixtures, each with its format's own tool.

    python -m tests.engine.model.checkpoints.writers.folders [NAME...]

It needs a venv of its own, with llmcompressor, auto-round, gptqmodel and nvidia-modelopt. On two cores, set
GPTQMODEL_CPU_WORKERS=2. No reference uses Weir.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, TokenizersBackend

from tests.engine.model.architectures import VOCAB, tiny
from tests.engine.model.checkpoints.writers.reference import FIXTURES, record

GROUP = 32
# A dense layer, and a layer of experts.
SIZES = {
    **{"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "initializer_range": 0.15},
    **{"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
}
KEPT = ["lm_head", "re:.*embed_tokens", "re:.*mlp.gate$", "re:.*norm"]


def weights_of(folder):
    return {
        key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()
    }


def amend(folder, **fields):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields, indent=1))


def dense_model(folder, weights):
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as dense:
        config.save_pretrained(dense)
        save_file(
            {key: value.float().contiguous() for key, value in weights.items()}, f"{dense}/model.safetensors"
        )
        model, report = AutoModelForCausalLM.from_pretrained(dense, dtype="float32", output_loading_info=True)
    assert not report["missing_keys"]
    return model


def compressed(preset, source, target, group=GROUP):
    from compressed_tensors.compressors.nvfp4 import base
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import model_free_ptq

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = group
    if scheme.weights.block_structure:
        scheme.weights.block_structure = [group, group]
    model_free_ptq(source, target, scheme, ignore=KEPT, max_workers=1, device="cpu")
    # The dequantizer rounds to the type of the scales.
    weights = {
        key: value.float() if key.endswith("scale") and value.dtype.itemsize == 2 else value
        for key, value in weights_of(target).items()
    }
    # And NVFP4 to bfloat16.
    with mock.patch.object(
        base, "unpack_fp4_from_uint8", partial(base.unpack_fp4_from_uint8, dtype=torch.float32)
    ):
        return CompressedTensorsDequantizer(target, dtype=torch.float32).process(weights)


def block_fp8(source, target, group=GROUP):
    """DeepSeek's layout is that of compressed-tensors under other names."""
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer

    compressed("FP8_BLOCK", source, target, group)
    weights = {
        key.replace("weight_scale", "weight_scale_inv"): value for key, value in weights_of(target).items()
    }
    save_file(weights, f"{target}/model.safetensors")
    Path(target, "model.safetensors.index.json").unlink(missing_ok=True)
    amend(
        target,
        quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [group, group]},
    )
    return FP8BlockDequantizer(
        targets=["re:.*_proj$"], weight_block_size=(group, group), dtype=torch.float32
    ).process(weights)


def auto_round(layout, source, target, group=GROUP, bits=4):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    options = {
        "bits": bits,
        "group_size": group,
        "sym": layout == "auto_gptq",
        "iters": 0,
        "disable_opt_rtn": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        AutoRound(str(source), device_map="cpu", **options).quantize_and_save(folder, format=layout)
        shutil.copytree(next(Path(folder).rglob("config.json")).parent, target, dirs_exist_ok=True)
    weights = weights_of(target)
    for name in [key.removesuffix(".qweight") for key in weights if key.endswith(".qweight")]:
        codes, zeros, scales = (weights.pop(f"{name}.{part}") for part in ("qweight", "qzeros", "scales"))
        if layout == "auto_awq":
            weights[f"{name}.weight"] = dequantize_gemm(codes, zeros, scales.float(), bits, group).T
            continue
        inputs = len(codes) * 32 // bits
        layer = QuantLinear(bits, group, inputs, scales.shape[1], bias=False)
        layer.qweight, layer.qzeros, layer.scales = codes, zeros, scales.float()
        weights[f"{name}.weight"] = layer(torch.eye(inputs)).T
    return {key: value for key, value in weights.items() if not key.endswith("g_idx")}


def gptqmodel(layout, source, target, group=GROUP):
    """Calibrated, in the order of the activations, with zero points."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(
        bits=4,
        group_size=group,
        desc_act=True,
        act_group_aware=False,
        sym=False,
        format=layout,
        device="cpu",
        offload_to_disk=False,
    )
    model = GPTQModel.load(str(source), config)
    rows = torch.randint(3, VOCAB, (8, 64), generator=torch.Generator().manual_seed(0)).tolist()
    model.quantize(
        [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows], backend=BACKEND.TORCH
    )
    model.save(str(target))
    weights = weights_of(target)
    for name, layer in GPTQModel.load(str(target), backend=BACKEND.TORCH, device="cpu").model.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = weights[f"{name}.scales"].float()
            weights = {key: value for key, value in weights.items() if not key.startswith(f"{name}.")}
            weights[f"{name}.weight"] = layer.dequantize_weight().T
    return weights


def modelopt(source, target):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source)
    rows = torch.randint(3, VOCAB, (8, 64), generator=torch.Generator().manual_seed(0))
    quantization.quantize(model, quantization.NVFP4_DEFAULT_CFG, lambda model: model(rows))
    export_hf_checkpoint(model, export_dir=target)
    weights = weights_of(target)
    for key in [key for key, value in weights.items() if value.dtype == torch.uint8]:
        codes = weights[key]
        packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        scales = {"scale": weights.pop(f"{key}_scale"), "double_scale": weights.pop(f"{key}_scale_2")}
        weights[key] = packed.dequantize(torch.float32, block_sizes={-1: 16}, **scales)
    return {key: value for key, value in weights.items() if not key.endswith("input_scale")}


def gpt_oss(source, target):
    """OpenAI's writer needs a GPU. Any bytes are valid blocks, and transformers reads them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    shutil.copytree(source, target, dirs_exist_ok=True)
    dense, stored = weights_of(source), {}
    for key, value in dense.items():
        if value.ndim < 3:
            stored[key] = value
            continue
        shape = (len(value), value.shape[2], value.shape[1] // 32)
        stored[f"{key}_blocks"] = blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        stored[f"{key}_scales"] = scales = torch.randint(120, 124, shape, dtype=torch.uint8)
        dense[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, f"{target}/model.safetensors")
    amend(target, quantization_config={"quant_method": "mxfp4"})
    return dense


# Each writes `source` to `target`, and returns what its library makes of `target`.
WRITERS = {
    **{
        f"ct-{preset.lower()}": partial(compressed, preset)
        for preset in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16")
    },
    "block-fp8": block_fp8,
    "gptq": partial(auto_round, "auto_gptq"),
    "awq": partial(auto_round, "auto_awq"),
    "gptq-act-order": partial(gptqmodel, "gptq"),
    "gptq-v2": partial(gptqmodel, "gptq_v2"),
    "modelopt-nvfp4": modelopt,
    "mxfp4": gpt_oss,
}
OTHER_MODELS = {"mxfp4": "gpt_oss", "gptq-act-order": "qwen3", "modelopt-nvfp4": "qwen3"}


def write(name):
    kind = OTHER_MODELS.get(name, "qwen3_moe")
    sizes = {key: value for key, value in SIZES.items() if kind != "gpt_oss" or key != "num_experts"}
    if name == "gptq-v2":
        # GPTQModel expects experts in every layer.
        sizes["mlp_only_layers"] = []
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as target:
        tiny(kind, **sizes, tie_word_embeddings=kind != "gpt_oss").bfloat16().save_pretrained(source)
        words = Tokenizer(models.BPE({chr(index + 33): index for index in range(VOCAB)}, []))
        TokenizersBackend(tokenizer_object=words, pad_token="!", eos_token="#").save_pretrained(source)
        record(dense_model(source, WRITERS[name](source, target)), name)
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        (FIXTURES / name).mkdir()
        for file in Path(target).iterdir():
            if file.name.startswith(("config", "model", "hf_quant")):
                shutil.copy(file, FIXTURES / name)


if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        write(name)
