"""How much a client may ask for."""

from typing import Annotated

from msgspec import Meta, Struct


class LimitSettings(Struct, frozen=True, kw_only=True):
    max_body_bytes: Annotated[
        int, Meta(ge=1, le=1 << 30, description="An HTTP body, or all of a Triton request's inputs.")
    ] = 8 << 20
    max_json_values: Annotated[
        int, Meta(ge=1000, description="JSON values in a request; a key, list or object counts 4 more.")
    ] = 1_000_000
    max_reply_bytes: Annotated[
        int,
        Meta(
            ge=1,
            description="A reply that is not streamed. A token's logprob counts 160, and an alternative 64.",
        ),
    ] = 128 << 20
    max_messages: Annotated[int, Meta(ge=1, description="Messages in a conversation.")] = 10_000
    max_choices: Annotated[int, Meta(ge=1, le=128, description="The highest `n`.")] = 128
    max_prompts: Annotated[int, Meta(ge=1, description="Prompts in a completions request, times `n`.")] = 1024
    max_stop_strings: Annotated[int, Meta(ge=0, description="Entries in `stop`, or in `stop_token_ids`.")] = (
        256
    )
    max_stop_length: Annotated[int, Meta(ge=1, description="Characters in a stop string.")] = 4096
    max_logit_bias: Annotated[int, Meta(ge=0, description="Tokens in `logit_bias`.")] = 1024
    max_tools: Annotated[int, Meta(ge=0, description="Tools in a request.")] = 1024
    max_schema_bytes: Annotated[
        int, Meta(ge=1, description="One schema of a tool or of an answer, as compact JSON.")
    ] = 256 << 10
    max_schema_depth: Annotated[
        int, Meta(ge=1, le=120, description="Levels of JSON in a schema; a nested object takes two.")
    ] = 100
    max_prepare_s: Annotated[
        float, Meta(ge=0.01, le=600, description="CPU seconds to read, render and tokenize a request.")
    ] = 10.0
    max_prepare_mb: Annotated[
        int, Meta(ge=64, description="Memory for that, or to decode an image. A schema may take a quarter.")
    ] = 1024
    max_compile_s: Annotated[
        float, Meta(ge=0.01, le=600, description="CPU seconds for one try at compiling a schema.")
    ] = 0.8
    max_images: Annotated[int, Meta(ge=0, description="Images in a request.")] = 100
    max_image_pixels: Annotated[
        int, Meta(ge=1, le=89_000_000, description="Pixels in an image; a request may hold 8 times as many.")
    ] = 50_000_000
    max_image_bytes: Annotated[
        int, Meta(ge=1, description="All of a request's image files, fetched ones too.")
    ] = 32 << 20
    max_image_decode_s: Annotated[
        float,
        Meta(
            ge=0.04,
            le=600,
            description="CPU seconds to decode the largest image; a small one gets a quarter.",
        ),
    ] = 4.0
    max_image_fetch_s: Annotated[
        float, Meta(gt=0, le=600, description="Seconds to fetch all of a request's images.")
    ] = 10.0
    # Twice `max_prompts`, so that no one request can fill it.
    max_queue: Annotated[int, Meta(ge=1, description="Sequences that may wait for room to run.")] = 2048
    request_timeout_s: Annotated[
        float, Meta(gt=0, description="Seconds from a request's arrival to its end, its wait included.")
    ] = 3600.0
