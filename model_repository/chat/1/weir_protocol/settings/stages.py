"""Settings of the postprocess stages. They travel in a stream's first frame."""

from typing import Annotated

from msgspec import Meta, Struct


class StageSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    tool_call_cap: Annotated[int, Meta(ge=1, description="More calls than this end the turn.")] = 64
