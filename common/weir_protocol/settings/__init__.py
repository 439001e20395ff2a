"""Every setting has one definition, and one flat name in `config.pbtxt`, `WEIR_*` and `--set`."""

import difflib
import re
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from weir_protocol.errors import WeirError, checked
from weir_protocol.options import read_guards
from weir_protocol.settings.engine import EngineSettings, read_length
from weir_protocol.settings.limits import LimitSettings
from weir_protocol.settings.rules import RuleSettings
from weir_protocol.settings.server import ServerSettings
from weir_protocol.settings.stages import StageSettings

PREFIX = "WEIR_"
# Kubernetes sets these for a Service whose name starts with "weir".
_SERVICE_LINK = re.compile(r"WEIR_(\w+_)?(SERVICE_(HOST|PORT)\w*|PORT(_\d+_(TCP|UDP|SCTP)\w*)?)")
# The names of the settings that tune the guards of the level `eager`.
EAGER = re.compile(
    "(?!loop_data_share)(loop|fuzzy|think_loop|confident|line_loop|semantic_loop)_.*"
    "|cycle_calls|tool_reopen_cap|repeated_call_wait|inter_tool_prose|think_leak_openers"
)
# These settings have more spellings than their types do.
_READERS = {"guards": read_guards, "max_model_len": read_length}


class Settings(Struct, frozen=True):
    server: ServerSettings = ServerSettings()
    limits: LimitSettings = LimitSettings()
    engine: EngineSettings = EngineSettings()
    rules: RuleSettings = RuleSettings()
    stages: StageSettings = StageSettings()


GROUPS: dict[str, type[Struct]] = {group.name: group.type for group in msgspec.structs.fields(Settings)}
_GROUP_OF = {name: group for group, kind in GROUPS.items() for name in kind.__struct_fields__}


def from_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """The settings among these variables. An empty one is unset, as compose files leave it."""
    return {
        name.removeprefix(PREFIX).lower(): value
        for name, value in environment.items()
        if name.startswith(PREFIX) and value and not _SERVICE_LINK.fullmatch(name)
    }


def read_settings(values: Mapping[str, object]) -> Settings:
    """Settings from flat names. An unknown or ill-typed one is an error that names it."""
    grouped: dict[str, dict[str, object]] = {group: {} for group in GROUPS}
    for name, value in values.items():
        if name not in _GROUP_OF:
            hint = "".join(
                f"; did you mean {near}?" for near in difflib.get_close_matches(name, _GROUP_OF, 1)
            )
            raise WeirError(f"no such setting{hint}", name)
        grouped[_GROUP_OF[name]][name] = _READERS[name](value) if name in _READERS else value
    return msgspec.convert({group: checked(grouped[group], kind) for group, kind in GROUPS.items()}, Settings)


def changed_eager_settings(settings: Settings) -> list[str]:
    return [
        field.name
        for group in (settings.rules, settings.stages)
        for field in msgspec.structs.fields(group)
        if EAGER.fullmatch(field.name) and getattr(group, field.name) != field.default
    ]
