"""Settings of the service around the engine."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from weir_formats.dialects import DialectName
from weir_protocol.errors import checked, parse_json
from weir_protocol.keys import check_secret
from weir_protocol.options import Options, Positive

# The fields of a generation config that are defaults for the options of the same names.
SAMPLING_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class ServerSettings(Struct, frozen=True, kw_only=True):
    served_model_name: Annotated[
        str, Meta(description="Names that the shim answers to, with commas between; `*` takes any.")
    ] = ""
    chat_template: Annotated[str, Meta(description="A Jinja file to use in place of the model's own.")] = ""
    dialect: Annotated[
        DialectName | None, Meta(description="A tool-call dialect to use in place of the template's calls.")
    ] = None
    chat_format: Annotated[
        str, Meta(description="A JSON file with the output's format, in place of the learned one.")
    ] = ""
    default_chat_template_kwargs: Annotated[
        str, Meta(description="A JSON object of template variables, for requests that do not set them.")
    ] = ""
    override_generation_config: Annotated[
        str, Meta(description="A JSON object of sampling defaults. Its `max_new_tokens` caps every request.")
    ] = ""
    allow_replay: Annotated[bool, Meta(description="Accept the request field `replay`.")] = False
    dump: Annotated[str, Meta(description="A file that gets one JSON line a choice, users' text too.")] = ""
    api_key: Annotated[str, Meta(description="Keys that the shim asks for, with commas between.")] = ""
    keys: Annotated[
        str,
        Meta(description="A JSON file of named keys and their limits. It may change while the shim runs."),
    ] = ""
    allowed_origins: Annotated[
        str, Meta(description="Origins whose pages may call the shim, with commas between; `*` is any.")
    ] = ""
    image_hosts: Annotated[
        str,
        Meta(description="Hosts that image URLs may name, with commas between; `host:port` allows one port."),
    ] = ""
    drain_s: Annotated[
        float, Meta(ge=0, le=86400, description="Seconds that running streams get to finish after SIGTERM.")
    ] = 25.0
    shim_workers: Annotated[
        int, Meta(ge=0, le=64, description="The shim's processes; 0 is one for each 4 cores, from 1 to 4.")
    ] = 0
    kill_stuck_triton: Annotated[
        bool, Meta(description="End a Triton whose streams can only hang; turn it off on a shared one.")
    ] = True
    frame_budget: Annotated[
        int, Meta(ge=1, description="Frames a second that all streams share, between the two gaps below.")
    ] = 100
    min_frame_gap_ms: Annotated[
        int, Meta(ge=0, le=1000, description="The shortest time between two frames of one stream.")
    ] = 40
    max_frame_gap_ms: Annotated[
        int, Meta(ge=0, le=1000, description="The longest time that the budget may hold a stream's tokens.")
    ] = 150
    frame_ceiling: Annotated[
        int, Meta(ge=0, description="The most frames a second outside the shim; 0 is 350 a core, to 1,500.")
    ] = 0

    @property
    def api_keys(self) -> list[str]:
        return [key.strip() for key in self.api_key.split(",")] if self.api_key else []

    @property
    def hosts(self) -> list[str]:
        return [host.strip() for host in self.image_hosts.split(",") if host.strip()]

    @property
    def template_variables(self) -> dict[str, Any]:
        return _object(self.default_chat_template_kwargs, "default_chat_template_kwargs")

    @property
    def generation_config(self) -> dict[str, Any]:
        return _object(self.override_generation_config, "override_generation_config")

    @property
    def default_options(self) -> Options:
        """Those two settings, as a request's options."""
        config, name = self.generation_config, "override_generation_config"
        fields = {field: config[field] for field in SAMPLING_FIELDS if field in config}
        if config.get("do_sample") is False:
            fields["temperature"] = 0
        if "max_new_tokens" in config:
            fields["max_tokens"] = checked(config["max_new_tokens"], Positive, f"{name}.max_new_tokens")
        return checked(fields | {"chat_template_kwargs": self.template_variables}, Options, name)

    def __post_init__(self) -> None:
        # Reading them checks them.
        _ = self.default_options
        for key in self.api_keys:
            check_secret(key, "api_key")

    @property
    def origins(self) -> list[str]:
        """vLLM takes them as a JSON list, whose punctuation no origin holds."""
        given = [origin.strip(" \"'[").rstrip(" \"']/").lower() for origin in self.allowed_origins.split(",")]
        return [_as_browsers_write(origin) for origin in given if origin]


def _as_browsers_write(origin: str) -> str:
    """Without its scheme's usual port. An IPv6 address gets back the bracket that was taken for a list's."""
    usual = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(usual) + "]" * (origin.count("[") > origin.count("]"))


def _object(text: str, setting: str) -> dict[str, Any]:
    """A null is the same as no entry."""
    given = checked(parse_json(text.removeprefix("\ufeff"), setting), dict[str, Any], setting) if text else {}
    return {name: value for name, value in given.items() if value is not None}
