"""Settings as a Triton model receives them: its config's parameters, with the environment on top."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from weir_protocol.errors import WeirError
from weir_protocol.settings import Settings, from_environment, read_settings

_BACKENDS_OWN = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
_PARAMETER = re.compile(r"""\bparameters\b.*?\bkey\s*:\s*["'](.*?)["']""", re.DOTALL)


def model_settings(arguments: Mapping[str, str]) -> Settings:
    """The settings of the model that Triton initializes with these arguments."""
    parameters = msgspec.json.decode(arguments["model_config"]).get("parameters", {})
    values = {name: value["string_value"] for name, value in parameters.items() if name not in _BACKENDS_OWN}
    settings = read_settings(values | from_environment(os.environ))
    _check_home(arguments["model_name"], list(values))
    _check_home("chat", _ensemble_parameters(Path(arguments["model_repository"]).parent))
    return settings


def _check_home(model: str, names: list[str]) -> None:
    for name in names:
        home = "postprocess" if name == "dump" else "decoder"
        if home != model:
            raise WeirError(f"has no effect in {model}/config.pbtxt; move it to {home}/config.pbtxt", name)


def _ensemble_parameters(repository: Path) -> list[str]:
    """No code runs for an ensemble, so its steps look at its file. A remote repository has none here."""
    config = repository / "chat" / "config.pbtxt"
    text = config.read_text(errors="replace") if config.exists() else ""
    return _PARAMETER.findall(re.sub("#.*", "", text))
