"""The table, and the questions behind each count that should be zero."""

from collections.abc import Mapping

from bench.calls.arms import ARMS, Run
from bench.calls.question import Json, Question
from bench.calls.verdict import Verdict, judge
from bench.pairs import row

_COLUMNS = "right", "unusable call", "of those, unreported", "markup in the answer", "errors", "seconds"


def report(questions: list[Question], runs: Mapping[str, Run]) -> None:
    verdicts = {arm: {q.id: judge(q, run.replies[q.id]) for q in questions} for arm, run in runs.items()}
    row("questions", "server", *_COLUMNS)
    row(*["---"] * (2 + len(_COLUMNS)))
    groups = sorted({question.group for question in questions})
    for title, counted in [*((group, [group]) for group in groups), ("all", groups)]:
        ids = [question.id for question in questions if question.group in counted]
        for arm, run in runs.items():
            seconds = sum(run.seconds[group] for group in counted)
            row(
                f"{title}: {len(ids)}",
                ARMS[arm],
                *_counts([verdicts[arm][id] for id in ids]),
                f"{seconds:.0f}",
            )
    for arm, run in runs.items():
        print(f"\n{ARMS[arm]} ran on {run.origin}.")
        for id, each in verdicts[arm].items():
            if each.error or (arm != "vllm" and each.fault and (arm == "strict" or not each.reported)):
                print(f"  {id}: {each.error or each.fault}{'' if each.reported else ', unreported'}")

    def differences(title: str, arm: str, other: str, ids: list[str]) -> None:
        print(f"\n{title}: {len(ids)}")
        for id in ids:
            print(f"  {id}: {_cause(runs[arm].replies[id], runs[other].replies[id])}")

    if {"weir", "strict"} <= runs.keys():
        good = [id for id, each in verdicts["weir"].items() if each.right and not each.fault]
        spoiled = [id for id in good if not verdicts["strict"][id].right]
        differences(f"Of {len(good)} right and valid replies, strict made wrong", "strict", "weir", spoiled)
    if {"vllm", "front"} <= runs.keys():
        valid = {id: each.calls for id, each in verdicts["vllm"].items() if each.valid}
        changed = [id for id, calls in valid.items() if verdicts["front"][id].calls != calls]
        differences(f"Of vLLM's {len(valid)} valid calls, Weir on vLLM changed", "front", "vllm", changed)


def _counts(verdicts: list[Verdict]) -> list[int]:
    return [
        sum(each.right for each in verdicts),
        sum(bool(each.fault) for each in verdicts),
        sum(bool(each.fault) and not each.reported for each in verdicts),
        sum(each.markup for each in verdicts),
        sum(bool(each.error) for each in verdicts),
    ]


def _cause(reply: Json, other: Json) -> str:
    """Greedy tokens also change with rounding, which depends on the batch."""
    if "error" in reply:
        return "an error"
    if reply["prompt_token_ids"] != other["prompt_token_ids"]:
        return "the prompts differ"
    [choice], [other_choice] = reply["choices"], other["choices"]
    tokens = "the same tokens" if choice["token_ids"] == other_choice["token_ids"] else "other tokens"
    done = sorted({f"{each['name']} {each['detail']}".strip() for each in choice.get("interventions") or ()})
    return f"{tokens}; {', '.join(done) or 'no intervention'}"
