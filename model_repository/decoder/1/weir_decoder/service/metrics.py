"""The engine's statistics as metrics on Triton's port."""

import logging
from collections.abc import Callable
from typing import Literal, NamedTuple

log = logging.getLogger("weir")


class Metric(NamedTuple):
    name: str
    kind: Literal["COUNTER", "GAUGE"]
    description: str


# By the field of the engine's `Stats`.
METRICS = {
    "running": Metric("weir_running_sequences", "GAUGE", "Sequences in prefill or decoding"),
    "waiting": Metric("weir_waiting_sequences", "GAUGE", "Sequences that wait for room"),
    "blocks_used": Metric("weir_kv_blocks_used", "GAUGE", "KV cache blocks that sequences hold"),
    "blocks_total": Metric("weir_kv_blocks_total", "GAUGE", "KV cache blocks in all"),
    "states_used": Metric("weir_states_used", "GAUGE", "Slots of recurrent state that sequences hold"),
    "states_total": Metric("weir_states_total", "GAUGE", "Slots of recurrent state in all"),
    "decoded_tokens": Metric("weir_decoded_tokens_total", "COUNTER", "Tokens generated"),
    "prompt_tokens": Metric("weir_prompt_tokens_total", "COUNTER", "Prompt tokens taken in"),
    "cached_tokens": Metric("weir_cached_tokens_total", "COUNTER", "Prompt tokens found in the cache"),
    "preemptions": Metric("weir_preemptions_total", "COUNTER", "Sequences put back for lack of blocks"),
    "drafted_tokens": Metric("weir_drafted_tokens_total", "COUNTER", "Speculative tokens tried"),
    "accepted_tokens": Metric("weir_accepted_tokens_total", "COUNTER", "Speculative tokens kept"),
    "rollbacks": Metric("weir_rollbacks_total", "COUNTER", "Loops rolled back"),
}


class Meter:
    """`update` sets a gauge or adds to a counter. It is a round trip, so only changes are pushed."""

    def __init__(self, update: Callable[[Metric, float], None]) -> None:
        self._update = update
        self._pushed = dict.fromkeys(METRICS, 0)

    def push(self, stats: object) -> None:
        try:
            for field, metric in METRICS.items():
                value = getattr(stats, field)
                if change := value - self._pushed[field]:
                    self._pushed[field] = value
                    self._update(metric, value if metric.kind == "GAUGE" else change)
        except Exception:
            # This runs on the thread that sends frames, which must outlive a fault here.
            log.exception("the metrics could not be pushed")
