"""The model repository agrees with itself, and takes settings where they work."""

import json
import shutil
from pathlib import Path

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from weir_cli.launcher.server import REPOSITORY
from weir_protocol.errors import WeirError
from weir_runtime.parameters import model_settings

SOURCE = Path(__file__).parents[2] / "model_repository"


def config(model):
    return text_format.Parse((SOURCE / model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def types(tensors):
    return {t.name: model_config_pb2.DataType.Name(t.data_type).removeprefix("TYPE_") for t in tensors}


CHAT_INPUTS, CHAT_OUTPUTS = types(config("chat").input), types(config("chat").output)


@pytest.mark.parametrize(
    ("model", "inputs", "outputs"),
    [
        (
            "decoder",
            CHAT_INPUTS | {"query": "STRING", "control": "STRING"},
            {"frame": "STRING", "answer": "STRING"},
        ),
        ("postprocess", {"frame": "STRING"}, CHAT_OUTPUTS),
    ],
)
def test_each_step_has_the_ensembles_tensors(model, inputs, outputs):
    assert types(config(model).input) == inputs
    assert types(config(model).output) == outputs


def test_the_ensemble_wires_every_tensor_and_requires_none():
    chat = config("chat")
    decoder, postprocess = chat.ensemble_scheduling.step
    assert dict(decoder.input_map) == {name: name for name in CHAT_INPUTS}
    assert dict(decoder.output_map) == dict(postprocess.input_map) == {"frame": "frame"}
    assert dict(postprocess.output_map) == {name: name for name in CHAT_OUTPUTS}
    assert all(tensor.optional for tensor in chat.input)


def test_the_package_carries_the_same_configs_and_adapters():
    for file in [*SOURCE.glob("*/config.pbtxt"), *SOURCE.glob("*/1/model.py")]:
        assert (REPOSITORY / file.relative_to(SOURCE)).read_bytes() == file.read_bytes()
    assert (REPOSITORY / "chat" / "1").is_dir()


def settings_of(role, repository=SOURCE, model=None, **parameters):
    model = model or role
    written = {"parameters": {name: {"string_value": value} for name, value in parameters.items()}}
    return model_settings(
        {
            "model_name": model,
            "model_repository": str(repository / model),
            "model_config": json.dumps(written),
        },
        role,
    )


def test_a_variable_overrides_a_config_parameter(monkeypatch):
    monkeypatch.setenv("WEIR_MAX_SEQUENCES", "3")
    settings = settings_of("decoder", max_sequences="9", max_model_len="64", EXECUTION_ENV_PATH="env.tar.gz")
    assert (settings.engine.max_sequences, settings.engine.max_model_len) == (3, 64)


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        ("postprocess", "tool_call_cap", "move it to decoder/config.pbtxt"),
        ("decoder", "dump", "move it to postprocess/config.pbtxt"),
        ("decoder", "max_modle_len", "did you mean max_model_len"),
    ],
)
def test_a_parameter_that_would_do_nothing_stops_the_start(model, name, message):
    with pytest.raises(WeirError, match=f"{name}: .*{message}"):
        settings_of(model, **{name: "5"})


def test_a_parameter_on_the_ensemble_stops_the_start(tmp_path):
    shutil.copytree(REPOSITORY / "chat", tmp_path / "chat")
    with (tmp_path / "chat" / "config.pbtxt").open("a") as file:
        file.write('parameters: {\n  key: "model"\n  value: { string_value: "x" }\n}\n')
    with pytest.raises(WeirError, match="model: has no effect in chat/config"):
        settings_of("decoder", tmp_path)


def test_renamed_models_have_their_parameters_checked_and_other_ensembles_do_not(tmp_path):
    config = (REPOSITORY / "chat" / "config.pbtxt").read_text().replace('"decoder"', '"big-decoder"')
    (tmp_path / "big").mkdir()
    (tmp_path / "big" / "config.pbtxt").write_text(config + 'parameters { key: "threads" }')
    assert settings_of("decoder", tmp_path, "small-decoder", threads="3").engine.threads == 3
    with pytest.raises(WeirError, match=r"threads: has no effect in big/config.* of its decoder model"):
        settings_of("decoder", tmp_path, "big-decoder")
