"""Finds an image's tokens in a prompt, with no processor: they are the special ones that a text lacks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from weir_decoder.prompt.messages import Message
from weir_decoder.prompt.parts import joined
from weir_decoder.prompt.probes import QUESTION, rendered
from weir_decoder.prompt.template import Style, Template


class ImageTokens(NamedTuple):
    placeholder: str
    token: int
    # How many tokens the template itself writes on each side of the placeholder.
    before: int
    after: int
    special: frozenset[int]

    def expansion(self, plain: list[int], with_image: list[int]) -> list[int]:
        """From an engine's tokens for one message, without an image and with it."""
        found = _difference(plain, with_image, self.special)
        return found[self.before : len(found) - self.after]


def find_image_tokens(tokenizer: Any, config: Mapping[str, Any]) -> ImageTokens | None:
    """None for a model that takes no images."""
    if "vision_config" not in config or not tokenizer.chat_template:
        return None
    backend = tokenizer.backend_tokenizer
    special = frozenset(t for t, entry in backend.get_added_tokens_decoder().items() if entry.content.strip())
    template = Template(tokenizer, Style(only_parts=True, image_roles=("user",)))
    plain, with_image = (
        backend.encode(rendered(template, [message]), add_special_tokens=False).ids
        for message in (QUESTION, Message("user", joined([0, QUESTION.content])))
    )
    written = _difference(plain, with_image, special)
    # Gemma 3's template writes the token that opens an image, and not the configured one.
    token = written[0] if len(written) == 1 else config.get("image_token_id", config.get("image_token_index"))
    if token is None or token not in written:
        return None
    before = written.index(token)
    return ImageTokens(backend.id_to_token(token), token, before, len(written) - before - 1, special)


def _difference(plain: list[int], with_image: list[int], special: frozenset[int]) -> list[int]:
    own = special.difference(plain)
    places = [at for at, token in enumerate(with_image) if token in own]
    return with_image[places[0] : places[-1] + 1] if places else []
