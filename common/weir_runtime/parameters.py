"""Settings as a Triton model receives them: its config's parameters, with the environment on top."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from weir_protocol.errors import WeirError
from weir_protocol.settings import Settings, from_environment, read_settings

_PYTHON_BACKEND_PARAMETERS = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
_SHIM_SETTINGS = ("api_key", "drain_s")
_SETTINGS_OF_BOTH_MODELS = ("kill_stuck_triton",)
_PATHS = ("model", "chat_template", "dump")
_PARAMETER = re.compile(r"""\bparameters\b.*?\bkey\s*:\s*["'](.*?)["']""", re.DOTALL)


def model_settings(arguments: Mapping[str, str]) -> Settings:
    """The settings of the model that Triton initializes with these arguments."""
    parameters = msgspec.json.decode(arguments["model_config"]).get("parameters", {})
    values = {
        name: value["string_value"]
        for name, value in parameters.items()
        if name not in _PYTHON_BACKEND_PARAMETERS
    }
    settings = read_settings(_encoded(values | from_environment(os.environ)))
    _check_placement(arguments["model_name"], list(values))
    _check_placement("chat", _ensemble_parameters(Path(arguments["model_repository"]).parent))
    return settings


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


def _check_placement(model: str, names: list[str]) -> None:
    for name in names:
        if name in _SHIM_SETTINGS:
            raise WeirError(f"has no effect in {model}/config.pbtxt; give it to the shim", name)
        owner = "postprocess" if name == "dump" else "decoder"
        if owner != model and (model == "chat" or name not in _SETTINGS_OF_BOTH_MODELS):
            raise WeirError(f"has no effect in {model}/config.pbtxt; move it to {owner}/config.pbtxt", name)


def _ensemble_parameters(repository: Path) -> list[str]:
    """The parameter names in the ensemble's config, which has no code of its own to check them.

    With a remote model repository there is no such file, and nothing is checked.
    """
    config = repository / "chat" / "config.pbtxt"
    text = config.read_text(errors="replace") if config.exists() else ""
    return _PARAMETER.findall(re.sub("#.*", "", text))
