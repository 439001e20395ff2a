"""Settings of the decoder's token rules."""

from typing import Annotated

from msgspec import Meta, Struct


class RuleSettings(Struct, frozen=True, kw_only=True):
    steering: Annotated[bool, Meta(description="Steer thinking; off, stray think markers stay text.")] = True
    json_whitespace: Annotated[
        int, Meta(ge=0, description="The most white space that a grammar allows between JSON tokens.")
    ] = 24
    closing_bytes: Annotated[
        int, Meta(ge=0, description="The longest ending that closes JSON at `max_tokens`.")
    ] = 256
