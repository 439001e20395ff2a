"""Has the test models write candidates for the corpus, with the guards off.

Every line of a job's file must be read before it joins `live_honest.jsonl` or `live_loops.jsonl`.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from bench.corpus import prompts
from bench.corpus.recorded import RecordedLoop, RecordedReply
from weir_decoder.decoder import Decoder
from weir_offline.pipeline import Choice, Pipeline
from weir_protocol.options import Options
from weir_protocol.request import Request
from weir_protocol.settings import read_settings

PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM3-3B"
# A reply that runs out in this many copies of one period, over this many tokens, is taken to be endless.
COPIES, SPAN = 3, 60


@dataclass(frozen=True)
class Job:
    model: str
    prompts: tuple[str, ...]
    max_tokens: int
    seconds: int
    loops: bool = False


JOBS = {
    "loops-gpt2": Job("distilbert/distilgpt2", prompts.OPENINGS, 130, 35, loops=True),
    "loops-135m": Job(SMALL, prompts.OVERLONG, 280, 70, loops=True),
    "honest-135m": Job(SMALL, prompts.HONEST[16:], 200, 45),
    "honest-360m": Job(MEDIUM, prompts.HONEST, 220, 100),
    "begun-360m": Job(MEDIUM, tuple(prompts.BEGUN), 70, 60),
    "begun-granite": Job("ibm-granite/granite-4.0-350m", tuple(prompts.BEGUN)[2::3], 50, 24),
    "brief-3b": Job(LARGE, prompts.BRIEF, 100, 85),
}


def load(model: str) -> Decoder:
    settings = {
        "model": model,
        "draft_tokens": 0,
        "max_model_len": 1024,
        "kv_cache_gb": 2,
        "max_sequences": 25,
    }
    if "gpt2" not in model:
        return Decoder(read_settings(settings))
    with tempfile.TemporaryDirectory() as folder:
        template = Path(folder, "plain.jinja")
        template.write_text(PLAIN_TEMPLATE)
        return Decoder(read_settings(settings | {"chat_template": str(template)}))


def request(job: Job, prompt: str) -> Request:
    messages = [{"role": "user", "content": prompt}]
    if job.model == LARGE:
        # Its own system message is long, and slow to read on a CPU.
        messages.insert(0, {"role": "system", "content": "Be brief. /system_override"})
    if begun := prompts.BEGUN.get(prompt):
        messages.append({"role": "assistant", "content": begun})
    options = Options(
        max_tokens=job.max_tokens,
        temperature=0,
        guards=False,
        chat_template_kwargs={"enable_thinking": False},
        continue_final_message=bool(begun),
    )
    return Request(messages=messages, options=options)


def run(job: Job, decoder: Decoder) -> dict[str, Choice]:
    """The prompts in batches, until they end or the time is up."""
    pipeline, deadline = Pipeline(decoder.backend), time.monotonic() + job.seconds
    choices = {each: pipeline.add(*decoder.prepare(request(job, each), each))[0] for each in job.prompts}
    while decoder.backend.has_work() and time.monotonic() < deadline:
        pipeline.step()
    return choices


def cycle(texts: list[bytes]) -> tuple[str, str] | None:
    """The lead and the shortest period of a reply that ends in exact copies."""
    for period in range(1, len(texts) // COPIES + 1):
        start = len(texts) - period
        while start and texts[start - 1] == texts[start - 1 + period]:
            start -= 1
        if len(texts) - start < max(COPIES * period, SPAN):
            continue
        # A token may begin inside a character.
        for at in range(start, start + period):
            try:
                return b"".join(texts[:at]).decode(), b"".join(texts[at : at + period]).decode()
            except UnicodeDecodeError:
                continue
    return None


def candidates(job: Job) -> Iterator[RecordedLoop | RecordedReply]:
    decoder = load(job.model)
    for prompt, choice in run(job, decoder).items():
        if not choice.deltas:
            continue
        reply = choice.reply
        stopped = reply.finish_reason == "stop"
        if not job.loops and stopped and not reply.guard:
            begun = prompts.BEGUN.get(prompt, "")
            yield RecordedReply(job.model, prompt, begun + reply.content, begun)
        if not stopped and (found := cycle([decoder.vocabulary.texts[token] for token in choice.sent])):
            yield RecordedLoop(job.model, prompt, *found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where each job's candidates go")
    parser.add_argument("--job", action="append", choices=JOBS, help="all of them by default")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.job or JOBS:
        began, found = time.monotonic(), list(candidates(JOBS[name]))
        (arguments.folder / f"{name}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(found))
        print(f"{name}: {len(found)} candidates in {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
