"""The template variables that turn thinking on or off and set its effort."""

import re
from collections.abc import Mapping
from typing import Any

from weir_decoder.prompt.probes import QUESTION, quoted_words, rendered
from weir_decoder.prompt.template import Template
from weir_protocol.errors import checked
from weir_protocol.options import Options

# Qwen, GLM and SmolLM3 read the first; DeepSeek reads the second.
_ON_OFF = ("enable_thinking", "thinking")
_MODES = (("thinking", "chat"), ("enabled", "disabled"))
_EFFORT_NAMES = ("reasoning_effort", "reasoning_strength")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# For a template that prints whatever it is given.
_USUAL_EFFORTS = ["low", "medium", "high"]
_NO_EFFORT = "probeEffort"


def thinking_wanted(options: Options) -> bool | None:
    """Whether the request asks for thinking. None leaves it to the template's default."""
    if options.reasoning_effort == "none":
        return False
    for name in _ON_OFF:
        if (value := options.chat_template_kwargs.get(name)) is not None:
            return checked(value, bool, f"chat_template_kwargs.{name}")
    return True if options.reasoning_effort or options.thinking_token_budget else None


class Switches:
    def __init__(self, template: Template) -> None:
        self._template, source = template, template.source
        self.names = set(re.findall(r"\w+", source))
        self._quoted = quoted_words(source)
        modes = [pair for pair in _MODES if "thinking_mode" in self.names and pair[0] in self._quoted]
        self._modes = next(
            (
                pair
                for pair in modes
                if self._prompt({"thinking_mode": pair[1]}) != self._prompt({"thinking_mode": pair[0]})
            ),
            None,
        )
        # The words that each variable accepts.
        self.efforts = {name: words for name in _EFFORT_NAMES if (words := self._accepted(name))}
        self._off_by_default = [name for name in self.efforts if self._is_off_by_default(name)]
        # Whether the template itself can turn thinking off.
        self.can_turn_off = self._prompt(self._on_off(True)) != self._prompt(self._on_off(False))

    def variables(
        self,
        thinking: bool | None,
        effort: str | None = None,
        budget: int | None = None,
        given: Mapping[str, Any] = {},
    ) -> dict[str, Any]:
        """The client's `given` variables win, except that both on-off switches agree."""
        if thinking is None:
            return dict(given)
        return {**self._derived(thinking, effort, budget), **given, **dict.fromkeys(_ON_OFF, thinking)}

    def _derived(self, thinking: bool, effort: str | None, budget: int | None) -> dict[str, Any]:
        variables = self._on_off(thinking)
        if not (thinking or self.can_turn_off):
            effort = "minimal"
        elif not thinking:
            return variables
        if effort:
            variables |= {name: _nearest(effort, words) for name, words in self.efforts.items()}
        if budget and "thinking_budget" in self.names:
            variables["thinking_budget"] = budget
        flags = ["low_effort"] * (effort in ("minimal", "low")) + ["medium_effort"] * (
            effort in _EFFORTS[1:4]
        )
        return variables | dict.fromkeys([flag for flag in flags if flag in self.names][:1], True)

    def _on_off(self, on: bool) -> dict[str, Any]:
        variables: dict[str, Any] = dict.fromkeys(_ON_OFF, on)
        if self._modes:
            variables["thinking_mode"] = self._modes[not on]
        if not on:
            variables |= {name: "none" for name, words in self.efforts.items() if "none" in words}
            variables |= {"thinking_budget": 0} if "thinking_budget" in self.names else {}
        else:
            variables |= {name: _nearest("high", self.efforts[name]) for name in self._off_by_default}
        return variables

    def _accepted(self, name: str) -> list[str]:
        if name not in self.names:
            return []
        on = dict.fromkeys(_ON_OFF, True)
        prompts = {word: self._prompt(on | {name: word}) for word in (*_EFFORTS, _NO_EFFORT)}
        if _NO_EFFORT.lower() in prompts[_NO_EFFORT].lower():
            return [word for word in _EFFORTS if word in _USUAL_EFFORTS or word in self._quoted]
        words = [word for word in _EFFORTS if prompts[word]]
        if default := prompts[_NO_EFFORT]:
            # It reads an unknown word as its default. If no word of its own means that, `medium` will.
            words = [word for word in words if word in self._quoted]
            if words and default not in map(prompts.get, words):
                words = [word for word in _EFFORTS if word in words or word == "medium"]
        return words if set(words) - {"none"} else []

    def _is_off_by_default(self, name: str) -> bool:
        """Whether the model thinks only if this variable names an effort."""
        words, on = self.efforts[name], dict.fromkeys(_ON_OFF, True)
        default, high = self._prompt(on), self._prompt(on | {name: _nearest("high", words)})
        if "none" in words:
            return default == self._prompt(on | {name: "none"})
        return default.partition(QUESTION.content)[2] != high.partition(QUESTION.content)[2]

    def _prompt(self, variables: dict[str, Any]) -> str:
        return rendered(self._template, [QUESTION], variables=variables)


def _nearest(effort: str, words: list[str]) -> str:
    """Of those that mean thinking. The higher one, where two are as near."""
    wanted = _EFFORTS.index(effort)
    return min(
        [word for word in reversed(words) if word != "none"],
        key=lambda word: abs(_EFFORTS.index(word) - wanted),
    )
