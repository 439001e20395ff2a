"""What is found out about a model's chat at start."""

from typing import Any, NamedTuple

from weir_decoder.prompt.learning.learn import Learned, learn, read_format
from weir_decoder.prompt.probes import QUESTION, plain_template
from weir_decoder.prompt.template import read_template
from weir_decoder.prompt.traits import Traits
from weir_decoder.vocabulary import is_markup
from weir_formats.chat_format import ChatFormat
from weir_protocol.errors import WeirError
from weir_protocol.settings.server import ServerSettings


class Chat(NamedTuple):
    """What a model with a working template has."""

    learned: Learned
    traits: Traits
    # The template variables that a request may not set.
    reserved: set[str]


def learn_chat(tokenizer: Any, eos: list[int], settings: ServerSettings) -> Learned | str:
    """Or the reason why chat is unavailable. Only a bad file among the settings raises."""
    given = read_format(settings.chat_format) if settings.chat_format else None
    if path := settings.chat_template:
        tokenizer.chat_template = read_template(path)
    elif not tokenizer.chat_template:
        return "the model has no chat template"
    try:
        if QUESTION.content not in plain_template(tokenizer).render([QUESTION]):
            raise WeirError("the chat template does not write the user's message", "messages")
    except WeirError as error:
        if path:
            raise WeirError(f"{path}: {error.message}", "chat_template") from None
        return error.message
    stops = tokenizer.convert_ids_to_tokens([token for token in eos if token in range(len(tokenizer))])
    return learn(tokenizer, {*filter(None, [*stops, tokenizer.eos_token])}, settings.dialect, given)


def refusal(problem: str) -> str:
    return (
        f"Weir cannot read this model's tool calls: {problem}. Start the server with --dialect to have the "
        "model write a dialect instead, or describe its format in a file and pass --chat-format"
    )


def stop_tokens(
    form: ChatFormat, eos: list[int], controls: dict[str, int], between_turns: str
) -> tuple[set[int], set[int]]:
    """The checkpoint's and the format's, and those between two turns. None stands within a turn."""
    markers = form.markers
    within_turn = form.channels.end + form.channels.start if form.channels else ""
    stops = {*eos, *(controls[text] for text in form.stops if text in controls)}
    between = [text for text in controls if text in between_turns and not is_markup(text, markers)]
    return (
        stops - {token for text, token in controls.items() if text in within_turn},
        {controls[text] for text in sorted(between, key=between_turns.find)[:2]},
    )
