"""Tiny random checkpoints that take images, with transformers' whole model as their reference."""

import functools
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, TokenizersBackend

from tests.engine.steps.support import TINY, sequence
from tests.hybrids import MAIN
from weir_decoder.images.picture import Picture
from weir_decoder.images.vision import PlacedImage
from weir_engine.loading.load import load_model, open_checkpoint
from weir_engine.vision.encoder import load_encoder
from weir_protocol.settings.engine import EngineSettings

SOFT = 3
_NAMED = {f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "video", "audio", "boa", "eoa")}
_SPECIAL = [
    *("<pad>", "<s>", "</s>", *_NAMED.values(), "[IMG_BREAK]", "[IMG_END]"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<unk>"),
]
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"patch_size": 4, "initializer_range": 0.25}
_SQUARE = {"size": {"height": 24, "width": 24}}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20, "head_dim": 16}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 48, "num_position_embeddings": 16, "initializer_range": 0.25}
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}

# For each: the model's own fields, its language model's, its tower's, the image processor and the processor.
FAMILIES = {
    "idefics3": (
        {"scale_factor": 2},
        {"model_type": "llama"},
        _TOWER | {"image_size": 16},
        _TILES | {"image_processor_type": "Idefics3ImageProcessor"},
        {"image_seq_len": 4},
    ),
    "smolvlm": (
        {"scale_factor": 2},
        {"model_type": "llama"},
        _TOWER | {"image_size": 16},
        _TILES | {"image_processor_type": "SmolVLMImageProcessor"},
        {"image_seq_len": 4},
    ),
    "gemma3": (
        {"mm_tokens_per_image": 36},
        _WINDOWS,
        _TOWER | {"image_size": 24},
        _SQUARE | {"image_processor_type": "Gemma3ImageProcessor"},
        {"image_seq_length": 36},
    ),
    "gemma4": (
        {"audio_config": None},
        {
            **_WINDOWS,
            **{"layer_types": _WINDOWS["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2},
            **{"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": TINY["vocab_size"]},
            **{"global_head_dim": 16, "use_bidirectional_attention": "vision", "initializer_range": 0.1},
        },
        _TOWER
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256, "standardize": True},
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
        {},
    ),
    "qwen3_vl": (
        {},
        {"rope_parameters": _MROPE},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
        _QWEN_PIXELS | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        {},
    ),
    "qwen3_5": (
        {},
        MAIN["qwen3_5_text"] | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.75}},
        _QWEN_TOWER,
        _QWEN_PIXELS | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        {},
    ),
    "mistral3": (
        {},
        {"model_type": "mistral", "sliding_window": None},
        _TOWER | {"image_size": 64, "head_dim": 8},
        {"image_processor_type": "PixtralImageProcessorFast", "patch_size": 4, "size": {"longest_edge": 64}},
        {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"},
    ),
    # Weir has no code for this one.
    "llava": (
        {},
        {"model_type": "granite", "embedding_multiplier": 3.0},
        _TOWER | {"model_type": "clip_vision_model", "image_size": 24},
        {"image_processor_type": "CLIPImageProcessor", "crop_size": 24, **_SQUARE},
        {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    ),
}


def save_checkpoint(kind, folder, **text_changes):
    """Returns the model, in float32."""
    own, text, tower, pixels, processor = json.loads(json.dumps(FAMILIES[kind]))
    text = TINY | {"pad_token_id": 0} | text | text_changes
    config = AutoConfig.for_model(kind, text_config=text, vision_config=tower, **own)
    config.image_token_id, config.video_token_id, config.audio_token_id = SOFT, 6, 7
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    # Some start as zeros or ones, which would hide a mistake.
    for weight in model.eval().requires_grad_(False).parameters():
        if weight.ndim == 1 or not weight.any():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    words = {word: index for index, word in enumerate([*_SPECIAL, *map(str, range(200))])}
    backend = Tokenizer(models.WordLevel(words, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(_SPECIAL)
    TokenizersBackend(
        tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=_NAMED
    ).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(pixels))
    Path(folder, "processor_config.json").write_text(json.dumps(processor))
    return model


def encoder_of(folder, **settings):
    settings = EngineSettings(model=str(folder), **settings)
    return load_encoder(open_checkpoint(str(folder)), settings, torch.device("cpu"))


def picture(seed, width=56, height=40):
    pixels = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    Image.fromarray(pixels).resize((width, height)).save(file := io.BytesIO(), "PNG")
    return Picture(file.getvalue())


class Seeing:
    """A checkpoint, its encoder and its reference. A prompt is a list of pictures and counts of words."""

    def __init__(self, kind, **text_changes):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = self._folder.name
        self.reference = save_checkpoint(kind, self.folder, **text_changes)
        self.encoder = encoder_of(self.folder)
        self._parts = {}

    def text_model(self):
        return load_model(self.folder)

    def sequence(self, parts, **fields):
        tokens, images = [], []
        for part in parts:
            if isinstance(part, int):
                tokens += self.encoder._processor.tokenizer.encode(_words(part))
            else:
                own = self.encoder.expand(part)
                images.append(PlacedImage(len(tokens), len(own), part, self.encoder.encode(part)))
                tokens += own
        self._parts[made := sequence(tokens, images=images, **fields)] = parts
        return made

    @torch.no_grad()
    def logits(self, sequence):
        """The reference's logits for each place after the first, from one call of the processor."""
        parts, processor = self._parts[sequence], self.encoder._processor
        text = " ".join(_words(part) if isinstance(part, int) else processor.image_token for part in parts)
        images = [part.image for part in parts if not isinstance(part, int)]
        inputs = dict(processor(images=images or None, text=[text], return_tensors="pt"))
        assert inputs["input_ids"][0].tolist() == sequence.generation.prompt
        inputs["input_ids"] = torch.tensor([sequence.tokens[:-1]])
        del inputs["attention_mask"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(sequence.turn.tokens) - 1))
        return self.reference(**inputs, use_cache=False).logits[0]

    def assert_logprobs(self, sequence, chunks):
        """Of the output, and of the prompt if the request asked for those."""
        sent = [entry for chunk in chunks for entry in (*(chunk.prompt_logprobs or ())[1:], *chunk.logprobs)]
        assert sent
        start = 0 if chunks[0].prompt_logprobs else sequence.prompt_length - 1
        expected = self.logits(sequence)[start:].log_softmax(-1)
        torch.testing.assert_close(
            torch.tensor([entry.logprob for entry in sent]),
            expected[range(len(sent)), [entry.id for entry in sent]],
            atol=2e-3,
            rtol=0,
        )


seeing = functools.cache(Seeing)


def _words(count):
    return " ".join(str((count + 7 * index) % 200) for index in range(count))
