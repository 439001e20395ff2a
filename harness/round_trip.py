"""Has a chat template write turns, and sees whether Weir reads them back."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from harness.models import byte_tokenizer
from weir_decoder.prompt.builder import PromptBuilder
from weir_decoder.prompt.call_ids import with_ids
from weir_decoder.prompt.chat import Chat
from weir_decoder.prompt.learning.atoms import Atoms
from weir_decoder.prompt.messages import Message
from weir_decoder.prompt.phase import Phase, phase_of
from weir_decoder.prompt.probes import tool_for
from weir_formats.arguments.syntax import ToolCall
from weir_offline.parsing import OutputParser
from weir_protocol.options import read_options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

QUESTION = "What is on at the harbour?"
_THOUGHT, _TEXT = "The tide table will say.", "Let me look."
_CALLS = (
    ToolCall("", "tides", {"port": 'Le "Havre"\n  é', "days": 12, "metric": False}),
    ToolCall("", "book_berth", {"crew": ["Ana", "Bo"], "boat": {"length": 9}}),
)
# What published tokenizers make control tokens of, and those of them that their checkpoints stop at.
_CONTROL = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<｜[^<>｜]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|<\w+_of_turn>|<seed:eos>|<SPECIAL_\d+>|\[e~\['
    r"|\]<\]minimax\[>\[|</assistant>"
)
_EOS = "<|eos|>"


def save_tokenizer(folder: Path, template: str, base: str = "") -> None:
    """One with this template and its control tokens, on the vocabulary of the model `base` or on bytes."""
    backend = Tokenizer.from_file(hf_hub_download(base, "tokenizer.json")) if base else byte_tokenizer()
    backend.add_special_tokens(sorted(set(_CONTROL.findall(template.replace('\\"', '"')))))
    tokens = {"bos_token": "<|bos|>", "eos_token": _EOS}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens).save_pretrained(
        folder
    )


def turn_of(
    prompts: PromptBuilder, text: str = "", reasoning: str = "", calls: Sequence[ToolCall] = ()
) -> str:
    """What the template writes after the prompt, for an assistant that answers `QUESTION` like this."""
    assert isinstance(prompts.chat, Chat)
    learned, form = prompts.chat.learned, prompts.format
    question, on = Message("user", QUESTION), learned.switches.variables(True)
    tools = [tool_for(ToolCall("", call.name, {"key": ""})) for call in calls]
    messages = with_ids(
        [question, Message("assistant", text, reasoning=reasoning, calls=tuple(calls))], form.calls
    )
    prompt, whole = (
        learned.template.render(messages[:count], tools, on, open_turn=count == 1).partition(QUESTION)[2]
        for count in (1, 2)
    )
    if phase_of(form, prompt, "") is Phase.THINKING and not (reasoning and reasoning in whole):
        # The template leaves out the thought that its prompt opens.
        turn = _after(prompt.rpartition(form.think_open)[0], whole).rpartition(form.think_close)[2]
        return reasoning + form.think_close + turn.lstrip().removeprefix(form.think_open)
    return _after(prompt, whole)


def _after(prompt: str, whole: str) -> str:
    """In a prompt, a template may space the turn's header otherwise, or put a reminder before it."""
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    atoms = Atoms((), "")
    return atoms.split_start(whole, prompt)[1].removeprefix(atoms.before_last_marker(prompt)[1])


def misread(folder: Path) -> str:
    """What Weir gets wrong of an answer and of two calls, if anything."""
    parser = OutputParser(read_settings({"model": str(folder)}))
    prompts = parser.decoder.prompts
    assert isinstance(prompts.chat, Chat)
    if problem := prompts.chat.learned.problem:
        return f"refused: {problem}"
    traits = prompts.chat.traits
    calls = _CALLS[: 1 + traits.parallel_calls] if traits.calls else ()

    def written(text: str, made: Sequence[ToolCall]) -> str:
        tokens = parser.tokens_of(turn_of(prompts, text, _THOUGHT, made))
        return b"".join(map(prompts.vocabulary.spelling, tokens)).decode()

    # Some templates put text and calls in two turns.
    beside = (
        traits.text_with_reasoning and traits.text_beside_calls and _CALLS[0].name in written(_TEXT, calls)
    )
    for text, made in (_TEXT, ()), (_TEXT * beside, calls):
        output = written(text, made)
        options: dict[str, Any] = {
            "tools": [*map(tool_for, made)],
            "chat_template_kwargs": {"enable_thinking": True},
        }
        _, reply, masked = parser.parse(
            Request(messages=[{"role": "user", "content": QUESTION}], options=read_options(options)), output
        )
        got = (
            reply.reasoning,
            reply.content.strip(),
            [(c.name, json.loads(c.arguments)) for c in reply.calls],
            masked,
        )
        if got != (
            _THOUGHT * (_THOUGHT in output),
            text * (text in output),
            [(c.name, c.arguments) for c in made],
            "",
        ):
            return f"{output!r} gave {got}"
    return ""
