"""Variants of a checkpoint in a folder."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.engine.model.checkpoints.filling import filled
from tests.engine.model.checkpoints.writers.reference import FIXTURES
from weir_engine.loading.load import load_model
from weir_protocol.errors import WeirError


def edited(folder, change):
    [file] = folder.glob("*.safetensors")
    weights = {key: value.clone() for key, value in load_file(file).items()}
    change(weights)
    save_file(weights, file)
    return folder


def changed(name, folder, change):
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    return edited(folder, change)


def restated(folder, scheme=None, **fields):
    config = json.loads((folder / "config.json").read_text()) | fields
    if scheme:
        config["quantization_config"] |= scheme
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def weights_of(path):
    return filled(load_model(str(path), dtype="float32")).state_dict()


def refusal(path):
    with pytest.raises(WeirError) as caught:
        filled(load_model(str(path)))
    assert caught.value.param == "model"
    assert str(path) in caught.value.message
    return caught.value.message
