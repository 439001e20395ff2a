"""`weir chat` on a terminal."""

import os
import pty
import select
import subprocess

import pytest

from harness.dumps import read_records
from harness.servers import WEIR, wait_for

BLOCK = "  def f():\n\treturn 1\n\n/exit\nWhy?"
TYPED = BLOCK.replace("\n", "\r")


@pytest.mark.parametrize("paste", [f"\x1b[200~{TYPED}\x1b[201~", TYPED], ids=["marked", "unmarked"])
def test_a_pasted_block_is_one_message_and_exit_leaves(narrow_server, paste):
    ours, theirs = pty.openpty()
    command = [WEIR, "chat", "--triton", narrow_server.grpc, "--max-tokens", "1", "--temperature", "0"]
    before, screen = len(list(read_records(narrow_server.dump_file))), bytearray()

    def prompts():
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return screen.count(b"\n> ")

    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm"})
    try:
        for count, keys in enumerate([paste, "/exit"], 1):
            wait_for(lambda count=count: prompts() == count, seconds=60)
            os.write(ours, f"{keys}\r".encode())
        assert chat.wait(20) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)
    sent = [record.request.messages for record in read_records(narrow_server.dump_file)][before:]
    assert sent == [[{"role": "user", "content": BLOCK}]]
