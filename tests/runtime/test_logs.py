"""A log whose reader stalls or leaves costs only lines, and they are counted."""

import os
import re

from harness.servers import wait_for
from weir_runtime.logs import Output, dropped_lines


def test_each_line_is_either_written_in_order_or_counted():
    reading, writing = os.pipe()
    output, before, count = Output(writing), dropped_lines(), 20_000
    for number in range(count):
        output.say(f"line {number} {'x' * 100}")
    dropped = dropped_lines() - before
    assert 0 < dropped < count
    with open(reading) as lines:
        written, reported = [], 0
        while len(written) < count - dropped:
            if note := re.fullmatch(r"weir: (\d+) lines of this log were dropped\n", line := next(lines)):
                reported += int(note[1])
            else:
                written.append(int(line.split()[1]))
    assert (written, reported) == (sorted(set(written)), dropped)

    output.say("to nobody")
    wait_for(lambda: dropped_lines() - before == dropped + 1)
