"""The table in docs/formats.md: which published templates Weir reads back, and which real models finish."""

import re
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from bench.servers import weir
from harness.agent_task import REAL_MODELS, finishes_two_calls
from harness.round_trip import misread, save_tokenizer
from weir_decoder.prompt.builder import PromptBuilder
from weir_decoder.prompt.chat import Chat
from weir_decoder.prompt.tokenizer import load_tokenizer
from weir_protocol.settings import read_settings

# By a pattern for its templates' file names. The first match counts.
FAMILIES = {
    "gpt-oss (Harmony)": "gpt-?oss|llm-jp",
    "Muse": "muse",
    "Inkling": "inkling",
    "Gemma 4, FunctionGemma": "gemma-?4|diffusion_gemma|functiongemma",
    "Mistral": "mistral",
    "Llama 3.x, Llama 4": r"^(tool_chat_template_|meta-llama-)?llama-?[34]",
    "LFM": "lfm",
    "Olmo 3": "olmo",
    "Kimi": "kimi",
    "DeepSeek V3 to V4.1": "deepseek",
    "Seed-OSS": "seed",
    "Command": "cohere",
    "Granite": "granite",
    "Apertus": "apertus",
    "Nemotron": "nemotron",
    "MiniMax": "minimax",
    "GLM, Laguna": "glm|laguna",
    "Qwen": "qwen",
    "others": "",
}


def try_template(file: Path) -> tuple[str, str, float] | None:
    """The style of its calls, what went wrong, and the seconds to load it. None if it writes no calls."""
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(Path(folder), file.read_text())
        start = time.perf_counter()
        prompts = PromptBuilder(read_settings({"model": folder}), load_tokenizer(folder), None, [])
        seconds = time.perf_counter() - start
        if not isinstance(chat := prompts.chat, Chat) or not (
            chat.learned.support == "writes" or chat.learned.problem
        ):
            return None
        return prompts.format.style, misread(Path(folder)), seconds


def _real_model(family: str) -> str:
    with weir(model := REAL_MODELS[family], {}) as server:
        return f"{model.partition('/')[2]}: {'finished' if finishes_two_calls(server.url) else 'FAILED'}"


def main(
    folders: Annotated[
        list[Path], typer.Argument(exists=True, file_okay=False, help="Folders of .jinja files.")
    ],
    real: Annotated[bool, typer.Option(help="Run the real models too.")] = True,
) -> None:
    results: dict[str, list[tuple[str, str, float]]] = {family: [] for family in FAMILIES}
    for file in sorted(file for folder in folders for file in folder.glob("*.jinja")):
        if "_training" not in file.name and (result := try_template(file)):
            family = next(
                name for name, pattern in FAMILIES.items() if re.search(pattern, file.stem, re.IGNORECASE)
            )
            results[family].append(result)
            if result[1]:
                typer.echo(f"{file.name}: {result[1]}", err=True)
    print("| family | calls | templates read back | refused | real model |\n| --- | --- | --- | --- | --- |")
    for family, tried in results.items():
        styles = ", ".join(
            f"`{style}`" for style in sorted({style for style, wrong, _ in tried if not wrong})
        )
        right, refused = (
            sum(not wrong for _, wrong, _ in tried),
            sum(wrong.startswith("refused") for _, wrong, _ in tried),
        )
        model = _real_model(family) if real and family in REAL_MODELS else "template only"
        print(f"| {family} | {styles} | {right} of {len(tried)} | {refused or ''} | {model} |")
    slowest = max(seconds for tried in results.values() for _, _, seconds in tried)
    print(f"\nThe slowest took {slowest:.2f} s to load and learn.")


if __name__ == "__main__":
    typer.run(main)
