"""Settings as a Triton model receives them: its config's parameters, with the environment on top."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from weir_protocol.errors import WeirError
from weir_protocol.settings import Settings, from_environment, read_settings
from weir_protocol.tensors import CHAT, DECODER, POSTPROCESS

_PYTHON_BACKEND_PARAMETERS = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
_SHIM_SETTINGS = ("api_key", "keys", "allowed_origins", "drain_s", "shim_workers")
_SETTINGS_OF_BOTH_MODELS = ("kill_stuck_triton",)
_PATHS = ("model", "chat_template", "chat_format", "dump")
_PARAMETER = re.compile(r"""\bparameters\b.*?\bkey\s*:\s*["'](.*?)["']""", re.DOTALL)
_STEP = re.compile(r"""\bmodel_name\s*:\s*["'](.*?)["']""")


def model_settings(arguments: Mapping[str, str], role: str) -> Settings:
    """The settings of the model that Triton initializes with these arguments. `role` is its shipped name."""
    parameters = msgspec.json.decode(arguments["model_config"]).get("parameters", {})
    values = {
        name: value["string_value"]
        for name, value in parameters.items()
        if name not in _PYTHON_BACKEND_PARAMETERS
    }
    settings = read_settings(_encoded(values | from_environment(os.environ)))
    model = readable(arguments["model_name"])
    _check_placement(model, role, list(values))
    for ensemble, names in _ensemble_parameters(Path(arguments["model_repository"]).parent, model):
        _check_placement(ensemble, CHAT, names)
    return settings


def metric_labels(arguments: Mapping[str, str], role: str) -> dict[str, str]:
    """A renamed model labels its metrics, or two on one Triton would overwrite each other's gauges."""
    model = readable(arguments["model_name"])
    return {} if model == role else {"model": model}


def readable(text: str) -> str:
    """Decode a path or a variable as UTF-8. Triton's Python has the C locale, and escapes such bytes."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _encoded(values: Mapping[str, str]) -> dict[str, str]:
    """Paths in the form that this Python can open, and the rest as text."""
    names = values.get("served_model_name") or values.get("model", "")
    return {
        name: os.fsdecode(value.encode(errors="surrogateescape")) if name in _PATHS else readable(value)
        for name, value in {**values, "served_model_name": names}.items()
    }


def _check_placement(model: str, role: str, names: list[str]) -> None:
    for name in names:
        if name in _SHIM_SETTINGS:
            raise WeirError(f"has no effect in {model}/config.pbtxt; give it to the shim", name)
        owner = POSTPROCESS if name == "dump" else DECODER
        if owner != role and (role == CHAT or name not in _SETTINGS_OF_BOTH_MODELS):
            place = f"{owner}/config.pbtxt" if model == role else f"the config.pbtxt of its {owner} model"
            raise WeirError(f"has no effect in {model}/config.pbtxt; move it to {place}", name)


def _ensemble_parameters(repository: Path, model: str) -> Iterator[tuple[str, list[str]]]:
    """Each ensemble that has `model` as one of two steps, and the parameters that it cannot check itself.

    With a remote model repository there are no such files, and nothing is checked.
    """
    for config in repository.glob("*/config.pbtxt"):
        # Another team's model may be unreadable.
        with suppress(OSError):
            text = re.sub("#.*", "", config.read_text("utf-8", errors="replace"))
            if len(steps := _STEP.findall(text)) == 2 and model in steps:
                yield config.parent.name, _PARAMETER.findall(text)
